/* The one table of kernel sets, and which of them this CPU can run. */
#include "kernels.h"
#include "platform.h"

extern const FloatKernels floats_portable, floats_avx2, floats_avx512, floats_neon;
extern const FormatKernels int8_portable[], int8_avx2[], int8_vnni[], int8_dotprod[];
extern const GemmKernels gemm_bf16;

static bool always(void) { return true; }

#if defined(__x86_64__)
/* Every CPU with these two also has F16C, which older compilers cannot ask about. */
static bool has_avx2(void) { return CPU_HAS(avx2) && CPU_HAS(fma); }
static bool has_avx512(void) { return has_avx2() && CPU_HAS(avx512f); }
static bool has_vnni(void) { return has_avx512() && CPU_HAS(avx512bw) && CPU_HAS(avx512vnni); }
static bool has_bf16(void) { return has_vnni() && CPU_HAS(avx512bf16); }
#elif defined(__aarch64__)
static bool has_dotprod(void) { return CPU_HAS_DOTPROD; }
#endif

const KernelSet kernel_sets[] = {
#if defined(__x86_64__)
    {.name = "avx512_bf16",
     .supported = has_bf16,
     .floats = &floats_avx512,
     .integers = int8_vnni,
     .bf16 = &gemm_bf16},
    {.name = "avx512_vnni", .supported = has_vnni, .floats = &floats_avx512, .integers = int8_vnni},
    {.name = "avx512", .supported = has_avx512, .floats = &floats_avx512, .integers = int8_avx2},
    {.name = "avx2", .supported = has_avx2, .floats = &floats_avx2, .integers = int8_avx2},
#elif defined(__aarch64__)
    {.name = "neon_dotprod",
     .supported = has_dotprod,
     .floats = &floats_neon,
     .integers = int8_dotprod},
    {.name = "neon", .supported = always, .floats = &floats_neon, .integers = int8_portable},
#endif
    {.name = "portable",
     .supported = always,
     .floats = &floats_portable,
     .integers = int8_portable},
    {0},
};

const char *kernel_set_name(int set) { return kernel_sets[set].name; }
bool kernel_set_supported(int set) { return kernel_sets[set].supported(); }
bool kernel_set_has_bf16(int set) { return kernel_sets[set].bf16; }
