/* Criterion runs each test by executing its own binary again. Under qemu-user that child would not
 * start, or would run on the host's CPU, so this execve puts BNORM_TEST_EMULATOR in front of it. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int execve(const char *path, char *const argv[], char *const envp[]) {
    const char *emulator = getenv("BNORM_TEST_EMULATOR");
    if (!emulator) return (int)syscall(SYS_execve, path, argv, envp);

    /* The path may be /proc/self/exe, which would come to mean the emulator. */
    char program[PATH_MAX];
    if (!realpath(path, program)) return -1;
    char *words[64] = {"sh", "-c", "exec $0 \"$@\"", (char *)emulator, program};
    for (size_t i = 1; argv[i] && i + 5 < sizeof words / sizeof *words; i++) words[i + 4] = argv[i];
    return (int)syscall(SYS_execve, "/bin/sh", words, envp);
}
