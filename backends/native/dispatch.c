/* The one table of kernel sets, and which of them this CPU can run. */
#include "kernels.h"

extern const FloatKernels floats_portable, floats_avx2, floats_avx512;
extern const Int8Kernels int8_portable, int8_avx2, int8_vnni;

static bool always(void) { return true; }

#if defined(__x86_64__)
/* Every CPU with these two also has F16C, which older compilers cannot ask about. */
static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
static bool has_avx512(void) { return has_avx2() && __builtin_cpu_supports("avx512f"); }
static bool has_vnni(void) { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }
#endif

const KernelSet kernel_sets[] = {
#if defined(__x86_64__)
    {"avx512_vnni", has_vnni, &floats_avx512, &int8_vnni},
    {"avx512", has_avx512, &floats_avx512, &int8_avx2},
    {"avx2", has_avx2, &floats_avx2, &int8_avx2},
#endif
    {"portable", always, &floats_portable, &int8_portable},
    {0},
};

const char *kernel_set_name(int set) { return kernel_sets[set].name; }
bool kernel_set_supported(int set) { return kernel_sets[set].supported(); }
