// Preloaded by slow_fs.py: makes one directory as slow as a network file system, and logs its calls.
//
// Calls through libc are wrapped. Those that the program makes itself, as rustix does, are caught
// by a seccomp filter. SLOW_FS_ROOT names the directory and SLOW_FS_LOG a file that holds a `Log`.

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#ifndef __x86_64__
#error "the trap handler reads the registers of x86-64"
#endif

typedef struct {
  char kind[8];
  int64_t start_ns, end_ns, bytes;
} Call;

// The script sets the first two fields, and nothing is slowed or logged while they are 0.
typedef struct {
  int64_t delay_ns, bytes_per_second;
  _Atomic int64_t count, link_free_ns;
  Call calls[];
} Log;

enum { MOST_DESCRIPTORS = 1 << 20, NFS_MAGIC = 0x6969 };

static Log *shared;
static int64_t capacity;
static const char *root;
static _Atomic char is_slow[MOST_DESCRIPTORS];

static int64_t now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000L + now.tv_nsec;
}

static int slow_fd(int fd) { return fd >= 0 && fd < MOST_DESCRIPTORS && is_slow[fd]; }

static int slow_path(int directory, const char *path) {
  if (!path || path[0] != '/') return slow_fd(directory);
  return root && strncmp(path, root, strlen(root)) == 0;
}

static int mark(int fd, int slow) {
  if (fd >= 0 && fd < MOST_DESCRIPTORS) is_slow[fd] = slow;
  return fd;
}

// Holds back a call that began at `start`. Its bytes queue for the one link that all writes share.
static void finish(const char *kind, int64_t start, int64_t bytes) {
  if (!shared->bytes_per_second) return;
  int error = errno;
  int64_t sent = start;
  if (bytes > 0) {
    int64_t busy = 1e9 * bytes / shared->bytes_per_second, free_at = shared->link_free_ns;
    do sent = (free_at > start ? free_at : start) + busy;
    while (!atomic_compare_exchange_weak(&shared->link_free_ns, &free_at, sent));
  }
  int64_t end = sent + shared->delay_ns;
  struct timespec until = {end / 1000000000, end % 1000000000};
  while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR) {}
  int64_t index = shared->count++;
  if (index < capacity) {
    Call *call = &shared->calls[index];
    *call = (Call){.start_ns = start, .end_ns = now_ns(), .bytes = bytes > 0 ? bytes : 0};
    memcpy(call->kind, kind, strlen(kind));
  }
  errno = error;
}

#define FORWARD(kind, name, slow, bytes, ...)            \
  static __typeof__(name) *real;                         \
  if (!real) real = dlsym(RTLD_NEXT, #name);             \
  int delayed = (slow);                                  \
  int64_t start = delayed ? now_ns() : 0;                \
  __auto_type result = real(__VA_ARGS__);                \
  if (delayed) finish(kind, start, bytes)

#define WRAP(kind, type, name, parameters, slow, bytes, ...) \
  type name parameters {                                     \
    FORWARD(kind, name, slow, bytes, __VA_ARGS__);           \
    return result;                                           \
  }

#define AT(path) slow_path(AT_FDCWD, path)
typedef const char *Path;

WRAP("write", ssize_t, write, (int fd, const void *b, size_t n), slow_fd(fd), result, fd, b, n)
WRAP("write", ssize_t, writev, (int fd, const struct iovec *v, int n), slow_fd(fd), result, fd, v, n)
WRAP("write", ssize_t, pwrite64, (int fd, const void *b, size_t n, off64_t at), slow_fd(fd), result,
     fd, b, n, at)
WRAP("read", ssize_t, read, (int fd, void *b, size_t n), slow_fd(fd), 0, fd, b, n)
WRAP("read", ssize_t, pread64, (int fd, void *b, size_t n, off64_t at), slow_fd(fd), 0, fd, b, n, at)
WRAP("sync", int, fsync, (int fd), slow_fd(fd), 0, fd)
WRAP("sync", int, fdatasync, (int fd), slow_fd(fd), 0, fd)
WRAP("lock", int, flock, (int fd, int how), slow_fd(fd), 0, fd, how)
WRAP("mkdir", int, mkdir, (Path p, mode_t mode), AT(p), 0, p, mode)
WRAP("rmdir", int, rmdir, (Path p), AT(p), 0, p)
WRAP("unlink", int, unlink, (Path p), AT(p), 0, p)
WRAP("unlink", int, unlinkat, (int d, Path p, int flags), slow_path(d, p), 0, d, p, flags)
WRAP("rename", int, rename, (Path from, Path to), AT(to), 0, from, to)
WRAP("link", int, linkat, (int c, Path from, int d, Path to, int flags), slow_path(d, to), 0, c,
     from, d, to, flags)
WRAP("list", DIR *, opendir, (Path p), AT(p), 0, p)
WRAP("stat", char *, realpath, (Path p, char *out), AT(p), 0, p, out)
WRAP("stat", int, stat64, (Path p, struct stat64 *s), AT(p), 0, p, s)
WRAP("stat", int, lstat64, (Path p, struct stat64 *s), AT(p), 0, p, s)
WRAP("stat", int, fstat64, (int fd, struct stat64 *s), slow_fd(fd), 0, fd, s)
WRAP("stat", int, statx, (int d, Path p, int flags, unsigned mask, struct statx *s),
     slow_path(d, p), 0, d, p, flags, mask, s)

int open64(Path path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  FORWARD("open", open64, AT(path), 0, path, flags, mode);
  return mark(result, delayed);
}

int close(int fd) {
  int was_slow = slow_fd(fd);
  mark(fd, 0);
  FORWARD("close", close, was_slow, 0, fd);
  return result;
}

// The direct system calls, with the arguments that hold a descriptor and a path, or -1.
static const struct {
  int number;
  const char *kind;
  int fd, path;
} TRAPPED[] = {
    {SYS_pwritev, "write", 0, -1},  {SYS_linkat, "link", 2, 3},    {SYS_renameat2, "rename", 2, 3},
    {SYS_statx, "stat", 0, 1},      {SYS_statfs, "stat", -1, 0},   {SYS_faccessat, "stat", 0, 1},
    {SYS_faccessat2, "stat", 0, 1}, {SYS_utimensat, "touch", 0, 1},
};
enum { TRAPS = sizeof TRAPPED / sizeof *TRAPPED };

static void on_trap(int signal, siginfo_t *info, void *context) {
  (void)signal;
  greg_t *r = ((ucontext_t *)context)->uc_mcontext.gregs;
  long a[] = {r[REG_RDI], r[REG_RSI], r[REG_RDX], r[REG_R10], r[REG_R8], r[REG_R9]};
  int number = info->si_syscall, error = errno, i = 0;
  while (TRAPPED[i].number != number) i++;
  int64_t start = now_ns();
  long result = syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]);
  r[REG_RAX] = result == -1 ? -errno : result;
  int fd = TRAPPED[i].fd, path = TRAPPED[i].path;
  if (slow_path(fd < 0 ? AT_FDCWD : a[fd], path < 0 ? NULL : (Path)a[path])) {
    // Or the writer would see tmpfs, and skip its syncs.
    if (number == SYS_statfs && result == 0) *(long *)a[1] = NFS_MAGIC;
    finish(TRAPPED[i].kind, start, number == SYS_pwritev ? result : 0);
  }
  errno = error;
}

static void require(int succeeded, const char *what) {
  if (succeeded) return;
  perror(what);
  _exit(1);
}

// Traps the calls made from [first, last], which lies within one aligned 4 GiB.
static void trap_calls_from(uint64_t first, uint64_t last) {
  enum { IP = offsetof(struct seccomp_data, instruction_pointer), HEAD = 6 };
  struct sock_filter code[HEAD + TRAPS + 2] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, IP + 4),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, first >> 32, 0, TRAPS + 4),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, IP),
      BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, (uint32_t)first, 0, TRAPS + 2),
      BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, (uint32_t)last, TRAPS + 1, 0),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      [HEAD + TRAPS] = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
  };
  for (int i = 0; i < TRAPS; i++)
    code[HEAD + i] =
        (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, TRAPPED[i].number, TRAPS - i, 0);
  struct sock_fprog program = {sizeof code / sizeof *code, code};
  require(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0, "slow_fs: seccomp");
}

// The program comes first. Libraries are left out: their threads may block the signal.
static int trap_program(struct dl_phdr_info *object, size_t size, void *unused) {
  (void)size, (void)unused;
  for (const ElfW(Phdr) *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum;
       part++) {
    if (part->p_type != PT_LOAD || !(part->p_flags & PF_X)) continue;
    uint64_t first = object->dlpi_addr + part->p_vaddr, last = first + part->p_memsz;
    for (; first <= last; first = (first | UINT32_MAX) + 1)
      trap_calls_from(first, last < (first | UINT32_MAX) ? last : first | UINT32_MAX);
  }
  return 1;
}

__attribute__((constructor)) static void begin(void) {
  int fd = open(getenv("SLOW_FS_LOG") ?: "", O_RDWR | O_CLOEXEC);
  require(fd >= 0, "slow_fs: SLOW_FS_LOG");
  off_t size = lseek(fd, 0, SEEK_END);
  shared = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  require(shared != MAP_FAILED, "slow_fs: mmap");
  capacity = (size - sizeof(Log)) / sizeof(Call);
  root = getenv("SLOW_FS_ROOT");

  sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO}, NULL);
  require(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0, "slow_fs: prctl");
  dl_iterate_phdr(trap_program, NULL);
}
