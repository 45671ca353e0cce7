# Exports the demo's model as a step of the build, for whichever system CMake is compiling for.
#
#   cmake -S examples/export -B build/example -DNNJIT=$PWD/.venv/bin/nnjit
#   cmake --build build/example
cmake_minimum_required(VERSION 3.18)
project(digits C)

find_program(NNJIT nnjit REQUIRED)
find_package(Threads REQUIRED)

set(MODEL "${CMAKE_CURRENT_SOURCE_DIR}/../../src/nnjit/tools/demo_data/digits_int8.tflite")
set(EXPORTED "${CMAKE_CURRENT_BINARY_DIR}/exported")
if(ANDROID)
  set(TARGET_FLAGS --target ${CMAKE_SYSTEM_PROCESSOR}-linux-android)
elseif(CMAKE_CROSSCOMPILING)
  set(TARGET_FLAGS --target ${CMAKE_SYSTEM_PROCESSOR}-linux-gnu)
endif()

add_custom_command(
  OUTPUT "${EXPORTED}/digits.h" "${EXPORTED}/libdigits.a"
  COMMAND "${NNJIT}" export "${MODEL}" --output "${EXPORTED}" --name digits --no-shared ${TARGET_FLAGS}
  DEPENDS "${MODEL}"
  VERBATIM)

add_executable(digits digits.c "${EXPORTED}/digits.h")
target_include_directories(digits PRIVATE "${EXPORTED}")
target_link_libraries(digits PRIVATE "${EXPORTED}/libdigits.a" Threads::Threads)
