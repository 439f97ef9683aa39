// The baseline for the NodeRecord benchmark: libibmad, one query at a time.
//
//   libibmad_loop COUNT GUID...
//
// Asks about the GUIDs in turn, COUNT times in all, and prints the nanoseconds
// that took.

#include <infiniband/mad.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (uint64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

int main(int argc, char **argv) {
  int classes[] = {IB_SMI_CLASS, IB_SMI_DIRECT_CLASS, IB_SA_CLASS};
  struct ibmad_port *port = mad_rpc_open_port(NULL, 0, classes, 3);
  ib_portid_t manager = {0};
  if (argc < 3 || !port || ib_resolve_smlid_via(&manager, 0, port) < 0)
    return 2;

  int guid_count = argc - 2;
  uint64_t guids[guid_count];
  for (int i = 0; i < guid_count; i++)
    guids[i] = strtoull(argv[2 + i], NULL, 0);

  uint64_t count = strtoull(argv[1], NULL, 0), start = now();
  for (uint64_t i = 0; i < count; i++) {
    uint8_t record[IB_MAD_SIZE] = {0};
    uint64_t guid = guids[i % guid_count];
    if (ib_node_query_via(port, guid, &manager, record) < 0 ||
        mad_get_field64(record, 0, IB_SA_NR_PORT_GUID_F) != guid)
      return 1;
  }
  printf("%" PRIu64 "\n", now() - start);
  mad_rpc_close_port(port);
  return 0;
}
