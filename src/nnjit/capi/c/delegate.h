typedef void (*nnjit_report_error)(const char* message);

/* The entry points of a LiteRT external delegate. The result is a TfLiteDelegate. */
void* tflite_plugin_create_delegate(char** keys, char** values, size_t count, nnjit_report_error report_error);
void tflite_plugin_destroy_delegate(void* delegate);
