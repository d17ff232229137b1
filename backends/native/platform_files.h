/* Reading a file by position, on each operating system. */
#pragma once
#include "platform.h"

/* file_read fills the whole buffer from `offset`, or returns false. It leaves the descriptor's own
 * position alone, and any number of threads may call it at once. */
#if defined(_WIN32)
#include <io.h>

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
#else
static inline bool file_read(int file, char *buffer, size_t size, int64_t offset) {
    return pread(file, buffer, size, offset) == (ssize_t)size;
}
#endif
