// Preloaded, it answers for a process's `cgroup` and `mountinfo` with the files in $FAKE_PROC.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <linux/fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

extern "C" int open64(const char *path, int flags, int mode) {
  char fake[4096];
  const char *name = strrchr(path, '/');
  if (!strncmp(path, "/proc/", 6) && (!strcmp(name, "/cgroup") || !strcmp(name, "/mountinfo"))) {
    snprintf(fake, sizeof fake, "%s%s", getenv("FAKE_PROC"), name);
    path = fake;
  }
  return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
