// A stand-in for libibverbs, for what Soft-RoCE lacks: InfiniBand ports, extended completion
// fields, raw packets, and speed. Requests complete inside the call that posts them. Posting and
// polling each take a spinlock, as on mlx5. Misuse aborts the process.
//
// Locks are taken in the order: fabric, queue pair, completion queue. Plain WRITEs and READs do
// without the first, and so are not kept from racing with a deregistration.
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC visibility push(hidden)

#define REQUIRE(condition) ((condition) ? (void)0 : misuse(__func__, #condition))
#define EXPORT __attribute__((visibility("default")))

enum { CLOCK_KHZ = 156250 };
#define CLOCK_MASK ((1ull << 48) - 1)

enum { MAX_SGE = 16, MAX_INLINE = 220, MAX_PAIRS = 1 << 14, PORT_LID = 7, GRH_LEN = 40 };

// The habits of one real driver. DOUBLE_DRIVER names it, and drivers.c lists them.
struct driver {
  const char *name;
  uint32_t vendor_id, max_msg_sz;
  // A post reads the first element of a list of no segments.
  bool reads_first_segment;
  // A send or a write then also carries the bytes that the element names.
  bool sends_first_segment;
  // A post returns its error number negated, and leaves errno alone.
  bool negates_errors;
  // A completion queue has room for one more than was asked, rounded up to a power of two.
  bool rounds_queues_up;
  // With wall-clock times, a poll that finds the clock busy loses its entry. The driver's own
  // library gives what is needed to convert raw ticks instead.
  bool has_mlx5_clock;
};

extern const struct driver *driver;
// What this driver makes of a list of `count` segments: how many of them it uses.
int segments_used(const struct ibv_sge *list, int count, bool sending);
int post_error(int error);
// Whether the clock is being adjusted, which lasts for as many calls as a test asks for.
bool clock_is_busy(void);

struct model {
  struct ibv_device device;
  uint8_t link_layer;
  // The optional completion fields. Without any, there are no extended verbs at all.
  uint64_t fields;
  // As on mlx4.
  bool timestamps_exclude_lids;
  // As on an Ethernet port whose RoCE is turned off.
  bool lacks_gids;
  struct context *open;
};

struct event {
  struct ibv_async_event event;
  struct event *next;
};

struct context {
  struct verbs_context verbs;
  struct model *model;
  // Events that nobody has read, oldest first. The descriptor counts them.
  pthread_mutex_t events_lock;
  struct event *events, **events_end;
  atomic_int children, unacknowledged;
};

struct domain {
  struct ibv_pd pd;
  atomic_int children;
};

struct entry {
  struct ibv_wc wc;
  uint16_t cvlan;
  uint64_t nanoseconds;
  // Polling the entry frees the send queue up to `sequence`.
  struct pair *sender;
  unsigned sequence;
};

struct queue {
  struct ibv_cq_ex cq;
  pthread_spinlock_t lock;
  struct entry *entries, *current;
  unsigned head, visible, tail, mask;
  bool armed, stamps;
  atomic_int users, unacknowledged;
} __attribute__((aligned(128)));

struct receive {
  uint64_t id;
  int count;
  struct ibv_sge segments[MAX_SGE];
};

// Guarded by the fabric's lock.
struct receives {
  struct receive *ring;
  unsigned head, tail, depth;
  int max_sge, users;
  // The queue pair that has the receives to itself, if there is one.
  uint32_t number;
  struct ibv_pd *pd;
  bool strips, failed;
};

struct shared {
  struct ibv_srq srq;
  struct receives receives;
};

struct work_queue {
  struct ibv_wq wq;
  struct receives receives;
};

struct table {
  struct ibv_rwq_ind_table table;
  unsigned size, users;
  struct work_queue *queues[];
};

struct request {
  struct ibv_send_wr wr;
  struct ibv_sge segments[MAX_SGE];
  unsigned sequence;
};

// These are never freed, so that a peer may look at one that has been destroyed.
struct pair {
  struct ibv_qp qp;
  pthread_spinlock_t lock;
  _Atomic enum ibv_qp_state state;
  struct ibv_qp_cap cap;
  struct ibv_qp_attr attr;
  unsigned posted;
  atomic_uint retired;
  // Requests that need the fabric's lock, or wait for a receive.
  struct request *waiting;
  unsigned head, tail;
  struct receives own, *receives;
  struct table *table;
  struct pair *next_stalled;
  bool live, stalled;
  int flows;
} __attribute__((aligned(128)));

struct handle {
  struct ibv_ah ah;
  struct ibv_ah_attr attr;
};

extern pthread_mutex_t fabric;
extern struct pair pairs[MAX_PAIRS];

_Noreturn void misuse(const char *function, const char *condition);
void *refuse(int error);
struct context *context_of(struct ibv_context *context);
void adopt(struct ibv_pd *pd, int count);
void raise_event(struct ibv_context *context, struct ibv_async_event event);
uint64_t wall_clock(void);
uint64_t ticks_at(uint64_t nanoseconds);
union ibv_gid gid_of(const struct model *model, int index);

// The bytes at `address`, if `key` grants `access` to all `len` of them in `pd`.
char *reach(struct ibv_pd *pd, uint32_t key, uint64_t address, size_t len, unsigned access);

// The same for a request of the peer of `pair`, whose key may also be a memory window's.
char *reach_remotely(struct pair *pair, uint32_t key, uint64_t address, size_t len,
                     unsigned access);
struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type);
int dealloc_mw(struct ibv_mw *mw);
void bind_or_invalidate(struct pair *pair, const struct ibv_send_wr *wr);
void count_windows(struct ibv_mr *mr, int count);

int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc);
int req_notify_cq(struct ibv_cq *cq, int solicited_only);
struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr);
void complete(struct ibv_cq *cq, struct entry *entry);
void reveal_entries(struct ibv_cq *cq);
void discard_entries(struct ibv_cq *cq, uint32_t number);

void receives_init(struct receives *receives, struct ibv_pd *pd, unsigned depth, int max_sge);
int receives_post(struct receives *receives, struct ibv_cq *cq, struct ibv_recv_wr *wr,
                  struct ibv_recv_wr **bad);
void receives_flush(struct receives *receives, struct ibv_cq *cq);
// Completes the oldest receive with `bytes`, or with nothing if that is null. False if too short.
bool receives_fill(struct receives *receives, struct ibv_cq *cq, const char *bytes,
                   struct entry entry);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr);
void fail_pair(struct pair *pair);
bool leads_here(const struct model *model, const struct ibv_ah_attr *address);

// Whether a test has asked for the request that is being posted to be refused.
bool refuses_next(void);
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
void advance(struct pair *pair);
void resume_stalled(void);

extern struct ibv_cq *_Atomic newest_cq;
extern struct ibv_srq *_Atomic newest_srq;
extern _Thread_local int polls_left;
extern _Thread_local void (*after_poll)(void);
bool flush_late(struct pair *pair);

void offer_frames(struct verbs_context *verbs);
void carry_frame(struct pair *sender, const char *frame, size_t len);

#pragma GCC visibility pop
