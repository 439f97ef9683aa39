// Type 2B memory windows.
#include "double.h"

enum { MAX_WINDOWS = 1 << 16, WINDOW_KEY = 1 << 30 };

// A key is a place in the table above the 8 bits that the user chooses.
static struct window {
  struct ibv_mw mw;
  bool live;
  // While it is bound: the number of the queue pair, and the key.
  _Atomic uint32_t number, key;
  struct ibv_mw_bind_info info;
} windows[MAX_WINDOWS];

static atomic_int allocations;

// For tests: how many windows have ever been allocated.
EXPORT int double_window_allocations(void) { return allocations; }

static struct window *window_of(uint32_t key) { return &windows[(key >> 8) % MAX_WINDOWS]; }

struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type) {
  REQUIRE(type == IBV_MW_TYPE_2);
  struct window *window = NULL;
  pthread_mutex_lock(&fabric);
  for (int tries = 0; tries < MAX_WINDOWS && !window; tries++) {
    uint32_t place = allocations++ % MAX_WINDOWS;
    if (windows[place].live)
      continue;
    window = &windows[place];
    *window =
        (struct window){{pd->context, pd, WINDOW_KEY | place << 8, .type = type}, .live = true};
    adopt(pd, 1);
  }
  pthread_mutex_unlock(&fabric);
  return window ? &window->mw : refuse(ENOMEM);
}

static void unbind(struct window *window) {
  if (atomic_exchange(&window->number, 0))
    count_windows(window->info.mr, -1);
}

int dealloc_mw(struct ibv_mw *mw) {
  struct window *window = (struct window *)mw;
  pthread_mutex_lock(&fabric);
  REQUIRE(window->live);
  unbind(window);
  window->live = false;
  adopt(mw->pd, -1);
  pthread_mutex_unlock(&fabric);
  return 0;
}

// The caller holds the fabric's lock.
void bind_or_invalidate(struct pair *pair, const struct ibv_send_wr *wr) {
  if (wr->opcode == IBV_WR_LOCAL_INV) {
    struct window *window = window_of(wr->invalidate_rkey);
    REQUIRE(window->live && window->key == wr->invalidate_rkey &&
            window->number == pair->qp.qp_num);
    unbind(window);
    return;
  }
  struct window *window = (struct window *)wr->bind_mw.mw;
  struct ibv_mw_bind_info info = wr->bind_mw.bind_info;
  bool writes = info.mw_access_flags & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
  REQUIRE(window->live && !window->number && window->mw.pd == pair->qp.pd && info.length > 0);
  REQUIRE(wr->bind_mw.rkey >> 8 == window->mw.rkey >> 8 && wr->bind_mw.rkey != window->key);
  REQUIRE(!window->key || window->mw.rkey == window->key);
  REQUIRE(reach(pair->qp.pd, info.mr->lkey, info.addr, info.length,
                IBV_ACCESS_MW_BIND | (writes ? IBV_ACCESS_LOCAL_WRITE : 0)));
  count_windows(info.mr, 1);
  window->info = info;
  window->key = wr->bind_mw.rkey;
  window->number = pair->qp.qp_num;
}

char *reach_remotely(struct pair *pair, uint32_t key, uint64_t address, size_t len,
                     unsigned access) {
  if (!(key & WINDOW_KEY))
    return reach(pair->qp.pd, key, address, len, access);
  struct window *window = window_of(key);
  if (window->number != pair->qp.qp_num || window->key != key)
    return NULL;
  uint64_t offset = address - window->info.addr;
  bool fits = offset <= window->info.length && len <= window->info.length - offset;
  return fits && (window->info.mw_access_flags & access) == access
             ? reach(pair->qp.pd, window->info.mr->lkey, address, len, 0)
             : NULL;
}
