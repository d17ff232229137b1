/* All that differs between operating systems: threads, aligned memory, files, the clock and asking
 * about the CPU.
 *
 * file_read fills the whole buffer from `offset`, or returns false. It leaves the descriptor's own
 * position alone, and any number of threads may call it at once. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#if defined(__x86_64__)
#include <cpuid.h>
/* Features that are too new for some compilers' __builtin_cpu_supports. They add no registers, so
 * the caller's test for AVX2 or AVX-512 shows whether the system saves theirs. */
static inline bool cpuid_7_1_has(int eax_bit) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> eax_bit & 1;
}
#define CPU_HAS_AVX_VNNI cpuid_7_1_has(4)
#define CPU_HAS_AVX512_BF16 cpuid_7_1_has(5)
#endif

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#define NOGDI
#include <io.h>
#include <malloc.h>
#include <windows.h>

typedef HANDLE Thread;
typedef DWORD ThreadResult;
typedef struct {
    SRWLOCK mutex;
    CONDITION_VARIABLE condition;
} Monitor;

static inline bool thread_start(Thread *thread, ThreadResult (*run)(void *), void *argument) {
    return (*thread = CreateThread(NULL, 0, run, argument, 0, NULL));
}
static inline void thread_join(Thread thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}
static inline void thread_yield(void) { SwitchToThread(); }
static inline int64_t process_id(void) { return GetCurrentProcessId(); }

static inline void monitor_init(Monitor *m) {
    *m = (Monitor){SRWLOCK_INIT, CONDITION_VARIABLE_INIT};
}
static inline void monitor_destroy(Monitor *m) { (void)m; }
static inline void monitor_lock(Monitor *m) { AcquireSRWLockExclusive(&m->mutex); }
static inline void monitor_unlock(Monitor *m) { ReleaseSRWLockExclusive(&m->mutex); }
static inline void monitor_wait(Monitor *m) {
    SleepConditionVariableSRW(&m->condition, &m->mutex, INFINITE, 0);
}
static inline void monitor_wake_all(Monitor *m) { WakeAllConditionVariable(&m->condition); }

static inline void *allocate_aligned(size_t alignment, size_t size) {
    return _aligned_malloc(size, alignment);
}
static inline void free_aligned(void *memory) { _aligned_free(memory); }

static inline bool file_read(int file, char *buffer, size_t size, int64_t offset) {
    /* A read moves its handle's position, and waits for other reads, so each has its own handle. */
    HANDLE own = ReOpenFile((HANDLE)_get_osfhandle(file), GENERIC_READ,
                            FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, 0);
    if (own == INVALID_HANDLE_VALUE) return false;
    OVERLAPPED at = {.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
    DWORD count;
    bool whole = ReadFile(own, buffer, (DWORD)size, &count, &at) && count == size;
    CloseHandle(own);
    return whole;
}

static inline double clock_seconds(void) {
    LARGE_INTEGER count, frequency;
    QueryPerformanceCounter(&count);
    QueryPerformanceFrequency(&frequency);
    return (double)count.QuadPart / frequency.QuadPart;
}

#if defined(__x86_64__)
/* __builtin_cpu_supports needs a library that clang may not find here. A feature is a bit of
 * cpuid's answer, and counts only if Windows saves its registers. */
enum { EAX, EBX, ECX, EDX, YMM_SAVED = 0x6, ZMM_SAVED = 0xe6 };
static inline bool cpuid_has(int leaf, int subleaf, int word, unsigned bit, unsigned saved) {
    unsigned r[4], state, high;
    if (!__get_cpuid(1, r, r + 1, r + 2, r + 3) || !(r[ECX] & bit_OSXSAVE)) return false;
    __asm__ volatile("xgetbv" : "=a"(state), "=d"(high) : "c"(0));
    return (state & saved) == saved && __get_cpuid_count(leaf, subleaf, r, r + 1, r + 2, r + 3) &&
           r[word] & bit;
}
#define CPU_HAS(feature) CPU_HAS_##feature
#define CPU_HAS_fma cpuid_has(1, 0, ECX, bit_FMA, YMM_SAVED)
#define CPU_HAS_avx2 cpuid_has(7, 0, EBX, bit_AVX2, YMM_SAVED)
#define CPU_HAS_avx512f cpuid_has(7, 0, EBX, bit_AVX512F, ZMM_SAVED)
#define CPU_HAS_avx512bw cpuid_has(7, 0, EBX, bit_AVX512BW, ZMM_SAVED)
#define CPU_HAS_avx512vnni cpuid_has(7, 0, ECX, bit_AVX512VNNI, ZMM_SAVED)
#else
#define CPU_HAS_DOTPROD IsProcessorFeaturePresent(43) /* PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE */
#endif

#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef pthread_t Thread;
typedef void *ThreadResult;
typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
} Monitor;

static inline bool thread_start(Thread *thread, ThreadResult (*run)(void *), void *argument) {
    sigset_t all, previous; /* it inherits a full mask, so that Ctrl-C reaches Python */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    bool started = !pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return started;
}
static inline void thread_join(Thread thread) { pthread_join(thread, NULL); }
static inline void thread_yield(void) { sched_yield(); }
static inline int64_t process_id(void) { return getpid(); }

static inline void monitor_init(Monitor *m) {
    pthread_mutex_init(&m->mutex, NULL);
    pthread_cond_init(&m->condition, NULL);
}
static inline void monitor_destroy(Monitor *m) {
    pthread_cond_destroy(&m->condition);
    pthread_mutex_destroy(&m->mutex);
}
static inline void monitor_lock(Monitor *m) { pthread_mutex_lock(&m->mutex); }
static inline void monitor_unlock(Monitor *m) { pthread_mutex_unlock(&m->mutex); }
static inline void monitor_wait(Monitor *m) { pthread_cond_wait(&m->condition, &m->mutex); }
static inline void monitor_wake_all(Monitor *m) { pthread_cond_broadcast(&m->condition); }

static inline void *allocate_aligned(size_t alignment, size_t size) {
    return aligned_alloc(alignment, size);
}
static inline void free_aligned(void *memory) { free(memory); }

static inline bool file_read(int file, char *buffer, size_t size, int64_t offset) {
    return pread(file, buffer, size, offset) == (ssize_t)size;
}

static inline double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_RAW, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

#if defined(__x86_64__)
#define CPU_HAS(feature) __builtin_cpu_supports(#feature)
#elif defined(__linux__)
#include <sys/auxv.h>
#define CPU_HAS_DOTPROD (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#elif defined(__APPLE__)
#define CPU_HAS_DOTPROD true /* every Mac with an ARM CPU */
#else
#define CPU_HAS_DOTPROD false
#endif
#endif

/* Only a hint, which only Linux takes, for the whole huge pages that lie within. */
static inline void prefer_huge_pages(char *memory, size_t size) {
#ifdef MADV_HUGEPAGE
    size_t huge = 2 << 20, skipped = -(uintptr_t)memory % huge;
    if (size > skipped) madvise(memory + skipped, (size - skipped) / huge * huge, MADV_HUGEPAGE);
#else
    (void)memory, (void)size;
#endif
}
