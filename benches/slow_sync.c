// Preloaded into a host, it makes each sync take SYNC_MICROS longer, and adds a byte to the file SYNC_MARKS.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static int slowly(long call, int file) {
    usleep(atoi(getenv("SYNC_MICROS")));
    int result = syscall(call, file);
    int marks = open(getenv("SYNC_MARKS"), O_WRONLY | O_CREAT | O_APPEND, 0600);
    if (write(marks, "x", 1) != 1) abort();
    close(marks);
    return result;
}

int fsync(int file) { return slowly(SYS_fsync, file); }
int fdatasync(int file) { return slowly(SYS_fdatasync, file); }
