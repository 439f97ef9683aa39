// Preloaded, this gives a program's sockets the buffers that Linux's default limits would. The real
// limits belong to the whole machine, and not to a network namespace.

#define _GNU_SOURCE
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int setsockopt(int socket, int level, int name, const void *value, socklen_t len) {
  static const int limit = 212992;
  if (level == SOL_SOCKET && (name == SO_RCVBUF || name == SO_SNDBUF)) {
    value = *(const int *)value < limit ? value : &limit;
  }
  return (int)syscall(SYS_setsockopt, socket, level, name, value, len);
}
