/* Preloaded into a process, this hides AVX-512, AVX-VNNI and AMX from it, so that every runtime picks its AVX2 kernels.
 * It needs a processor on which CPUID can be made to fault ("cpuid_fault" in /proc/cpuinfo). */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

enum { CPUID_OPCODE = 0xA20F, EXTENDED_FEATURES = 7 };
static const unsigned HIDDEN_IN_EBX = 0xDC230000, HIDDEN_IN_ECX = 0x5842, HIDDEN_IN_EDX = 0x3C0010C;

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void emulate_cpuid(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || *(unsigned short *)registers[REG_RIP] != CPUID_OPCODE) {
        signal(number, SIG_DFL);
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    allow_cpuid(0);
    if (leaf == EXTENDED_FEATURES && subleaf == 0) b &= ~HIDDEN_IN_EBX, c &= ~HIDDEN_IN_ECX, d &= ~HIDDEN_IN_EDX;
    if (leaf == EXTENDED_FEATURES && subleaf == 1) a = d = 0;
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void install_handler(void) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = emulate_cpuid, .sa_flags = SA_SIGINFO}, NULL);
    if (allow_cpuid(0)) {
        perror("this machine cannot make CPUID fault");
        exit(1);
    }
}
