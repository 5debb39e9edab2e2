/* Runs a command with what Linux 4.18, the kernel of RHEL 8, answers to newer system calls and flags.
 *
 *   linux-4.18 COMMAND...
 *
 * Calls are numbered as they were added, and rseq was that release's last. So pidfd_open, pidfd_getfd, clone3,
 * close_range, openat2, faccessat2, epoll_pwait2, io_uring, futex_waitv and process_madvise are all denied. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/ioctl.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define SKIP_UNLESS(test, value, steps) BPF_JUMP(BPF_JMP | BPF_##test, value, 0, steps)
#define FAIL(error) BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | (error))
#define REFUSE(call, argument, test, value, error) \
    LOAD(nr), SKIP_UNLESS(JEQ, SYS_##call, 3), LOAD(args[argument]), SKIP_UNLESS(test, value, 1), FAIL(error)

static struct sock_filter steps[] = {
    LOAD(nr), SKIP_UNLESS(JGT, SYS_rseq, 1), FAIL(ENOSYS),
    REFUSE(madvise, 2, JGE, 20, EINVAL), /* MADV_COLD, MADV_POPULATE_READ and on */
    REFUSE(memfd_create, 1, JSET, 0x18, EINVAL), /* MFD_NOEXEC_SEAL, MFD_EXEC */
    REFUSE(mremap, 3, JSET, 4, EINVAL), /* MREMAP_DONTUNMAP */
    REFUSE(membarrier, 0, JGE, 128, EINVAL), /* those for rseq, and on */
    REFUSE(userfaultfd, 0, JSET, 1, EINVAL), /* UFFD_USER_MODE_ONLY */
    REFUSE(ioctl, 1, JEQ, _IOWR('f', 17, char[104]), ENOTTY), /* PROCMAP_QUERY */
    /* F_ADD_SEALS with F_SEAL_FUTURE_WRITE or later. */
    LOAD(nr), SKIP_UNLESS(JEQ, SYS_fcntl, 5), LOAD(args[1]), SKIP_UNLESS(JEQ, 1033, 3),
    LOAD(args[2]), SKIP_UNLESS(JGE, 0x10, 1), FAIL(EINVAL),
    /* TCP's options after TCP_INQ. */
    LOAD(nr), SKIP_UNLESS(JEQ, SYS_setsockopt, 5), LOAD(args[1]), SKIP_UNLESS(JEQ, IPPROTO_TCP, 3),
    LOAD(args[2]), SKIP_UNLESS(JGT, 36, 1), FAIL(ENOPROTOOPT),
    BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
};

int main(int argc, char **argv)
{
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    if (argc < 2) {
        fputs("usage: linux-4.18 COMMAND...\n", stderr);
        return 2;
    }
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) {
        perror("cannot filter system calls");
        return 77;
    }
    if (syscall(SYS_pidfd_open, getpid(), 0) >= 0 || errno != ENOSYS) {
        fputs("the filter lets pidfd_open through\n", stderr);
        return 1;
    }
    execvp(argv[1], argv + 1);
    perror(argv[1]);
    return 127;
}
