/* The one table of kernel sets, and which of them this build and this CPU can run. */
#include "kernels.h"
#include "platform.h"

/* setup.py sets LEFT_OUT to the instruction sets that the compiler lacks, as in AVX_VNNI|BF16.
 * Their kernels do not exist, so the table must not refer to them. */
enum { AVX2 = 1, AVX_VNNI = 2, AVX512 = 4, VNNI = 8, BF16 = 16, NEON = 32, DOTPROD = 64 };
#ifndef LEFT_OUT
#define LEFT_OUT 0
#endif
#define BUILT(set) (((LEFT_OUT) & (set)) == 0)
#define IF_BUILT(set, kernels) (BUILT(set) ? (kernels) : NULL)

extern const FloatKernels floats_portable, floats_avx2, floats_avx512, floats_neon;
extern const FormatKernels int8_portable[], int8_avx2[], int8_avx_vnni[], int8_vnni[],
    int8_dotprod[];
extern const GemmKernels gemm_bf16;

static bool always(void) { return true; }

#if defined(__x86_64__)
/* Every CPU with these two also has F16C, which older compilers cannot ask about. */
static bool has_avx2(void) { return BUILT(AVX2) && CPU_HAS(avx2) && CPU_HAS(fma); }
static bool has_avx_vnni(void) { return BUILT(AVX_VNNI) && has_avx2() && CPU_HAS_AVX_VNNI; }
static bool has_avx512(void) { return BUILT(AVX512) && has_avx2() && CPU_HAS(avx512f); }
static bool has_vnni(void) {
    return BUILT(VNNI) && has_avx512() && CPU_HAS(avx512bw) && CPU_HAS(avx512vnni);
}
static bool has_bf16(void) { return BUILT(BF16) && has_vnni() && CPU_HAS_AVX512_BF16; }
#elif defined(__aarch64__)
static bool has_neon(void) { return BUILT(NEON); }
static bool has_dotprod(void) { return BUILT(DOTPROD) && has_neon() && CPU_HAS_DOTPROD; }
#endif

const KernelSet kernel_sets[] = {
#if defined(__x86_64__)
    {.name = "avx512_bf16",
     .supported = has_bf16,
     .floats = IF_BUILT(AVX512, &floats_avx512),
     .integers = IF_BUILT(VNNI, int8_vnni),
     .bf16 = IF_BUILT(BF16, &gemm_bf16)},
    {.name = "avx512_vnni",
     .supported = has_vnni,
     .floats = IF_BUILT(AVX512, &floats_avx512),
     .integers = IF_BUILT(VNNI, int8_vnni)},
    {.name = "avx512",
     .supported = has_avx512,
     .floats = IF_BUILT(AVX512, &floats_avx512),
     .integers = IF_BUILT(AVX2, int8_avx2)},
    {.name = "avx_vnni",
     .supported = has_avx_vnni,
     .floats = IF_BUILT(AVX2, &floats_avx2),
     .integers = IF_BUILT(AVX_VNNI, int8_avx_vnni)},
    {.name = "avx2",
     .supported = has_avx2,
     .floats = IF_BUILT(AVX2, &floats_avx2),
     .integers = IF_BUILT(AVX2, int8_avx2)},
#elif defined(__aarch64__)
    {.name = "neon_dotprod",
     .supported = has_dotprod,
     .floats = IF_BUILT(NEON, &floats_neon),
     .integers = IF_BUILT(DOTPROD, int8_dotprod)},
    {.name = "neon",
     .supported = has_neon,
     .floats = IF_BUILT(NEON, &floats_neon),
     .integers = int8_portable},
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
