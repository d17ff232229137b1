#pragma once
#pragma GCC system_header
#include_next <cpuid.h>

/* Every feature is present. */
#define __get_cpuid_count(leaf, subleaf, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0u)
