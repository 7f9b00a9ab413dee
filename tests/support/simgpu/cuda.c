// The few calls of the CUDA driver that the GPU benchmark's ballast makes, on the first simulated card.
#define _GNU_SOURCE
#include "ledger.h"

enum { OK, OUT_OF_MEMORY = 2 };

int cuInit(void) { return OK; }
int cuDeviceGet(int *device) { return *device = 0, OK; }
int cuDevicePrimaryCtxRetain(void) { return OK; }
int cuCtxSetCurrent(void) { return OK; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return *free = ledger_free(0), *total = ledger_total(0), OK; }
int cuMemAlloc_v2(void *address, size_t size) { return ledger_change(0, size) ? OK : OUT_OF_MEMORY; }
