// Protection domains, memory regions and address handles.
#include "double.h"
#include <sys/mman.h>

#undef ibv_reg_mr

enum { MAX_REGIONS = 1 << 16 };

// A key is a place in the table under a count of registrations, so an old one stays wrong.
static struct region {
  struct ibv_mr mr;
  _Atomic uint32_t key;
  uint64_t address;
  unsigned access;
  int windows;
  // Of a dma-buf.
  void *mapping;
  size_t mapped;
} regions[MAX_REGIONS];

static uint32_t registrations = MAX_REGIONS;

EXPORT struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
  struct domain *domain = calloc(1, sizeof *domain);
  domain->pd.context = context;
  context_of(context)->children++;
  return &domain->pd;
}

EXPORT int ibv_dealloc_pd(struct ibv_pd *pd) {
  REQUIRE(((struct domain *)pd)->children == 0);
  context_of(pd->context)->children--;
  free(pd);
  return 0;
}

void adopt(struct ibv_pd *pd, int count) { ((struct domain *)pd)->children += count; }

EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *bytes, size_t len, uint64_t address,
                                       unsigned access) {
  unsigned remote_writes = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
  REQUIRE(len > 0 && (access & IBV_ACCESS_LOCAL_WRITE || !(access & remote_writes)));
  struct region *region = NULL;
  pthread_mutex_lock(&fabric);
  for (int tries = 0; tries < MAX_REGIONS && !region; tries++) {
    uint32_t key = ++registrations;
    if (regions[key % MAX_REGIONS].key)
      continue;
    region = &regions[key % MAX_REGIONS];
    *region = (struct region){.mr = {pd->context, pd, bytes, len, .lkey = key, .rkey = key},
                              .address = address,
                              .access = access};
    region->key = key;
    adopt(pd, 1);
  }
  pthread_mutex_unlock(&fabric);
  return region ? &region->mr : refuse(ENOMEM);
}

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *bytes, size_t len, int access) {
  // Old kernels refuse optional flags here.
  REQUIRE(!(access & IBV_ACCESS_OPTIONAL_RANGE));
  return ibv_reg_mr_iova2(pd, bytes, len, (uintptr_t)bytes, access);
}

// Any descriptor that can be mapped stands for a dma-buf.
EXPORT struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len,
                                        uint64_t address, int fd, int access) {
  if ((offset ^ address) % getpagesize() || access & IBV_ACCESS_MW_BIND)
    return refuse(EINVAL);
  char *mapping = mmap(NULL, offset + len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (mapping == MAP_FAILED)
    return NULL;
  struct region *region =
      (struct region *)ibv_reg_mr_iova2(pd, mapping + offset, len, address, access);
  REQUIRE(region);
  region->mapping = mapping;
  region->mapped = offset + len;
  return &region->mr;
}

EXPORT int ibv_dereg_mr(struct ibv_mr *mr) {
  struct region *region = (struct region *)mr;
  pthread_mutex_lock(&fabric);
  REQUIRE(region->key == mr->lkey && region->windows == 0);
  region->key = 0;
  if (region->mapping)
    munmap(region->mapping, region->mapped);
  adopt(mr->pd, -1);
  pthread_mutex_unlock(&fabric);
  return 0;
}

void count_windows(struct ibv_mr *mr, int count) { ((struct region *)mr)->windows += count; }

char *reach(struct ibv_pd *pd, uint32_t key, uint64_t address, size_t len, unsigned access) {
  struct region *region = &regions[key % MAX_REGIONS];
  if (!key || region->key != key || region->mr.pd != pd || (region->access & access) != access)
    return NULL;
  uint64_t offset = address - region->address;
  return offset <= region->mr.length && len <= region->mr.length - offset
             ? (char *)region->mr.addr + offset
             : NULL;
}

EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr) {
  struct handle *handle = malloc(sizeof *handle);
  *handle = (struct handle){{.context = pd->context, .pd = pd}, *attr};
  adopt(pd, 1);
  return &handle->ah;
}

EXPORT int ibv_destroy_ah(struct ibv_ah *ah) {
  adopt(ah->pd, -1);
  explicit_bzero(ah, sizeof(struct handle));
  free(ah);
  return 0;
}
