// Libraries that are written in Rust import this from bcryptprimitives.dll, which Wine 8 lacks.
#include <windows.h>

BOOLEAN NTAPI SystemFunction036(void* buffer, ULONG bytes);  // RtlGenRandom.

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE* buffer, SIZE_T bytes) { return SystemFunction036(buffer, bytes); }
