// Completion queues, plain and extended, and their channels.
#include "double.h"
#include <sys/eventfd.h>

// With DOUBLE_DEFER set, an entry can be taken only by the second poll after it was added.
static bool defers;

__attribute__((constructor)) static void read_environment(void) { defers = getenv("DOUBLE_DEFER"); }

static _Thread_local unsigned last_queue_entries;

// For tests: the entries that this thread's latest completion queue would lock memory for.
EXPORT unsigned double_last_queue_entries(void) { return last_queue_entries; }

static _Thread_local bool haunted;
static _Thread_local struct ibv_wc ghost = {.wr_id = UINT64_MAX};

// For tests: this thread's plain polls follow each entry with the one before it, and with a
// failure of a request that never was.
EXPORT void double_haunt(bool on) { haunted = on; }

static _Thread_local bool replays;

// For tests: this thread's plain polls start with the last entry that it took while haunted.
EXPORT void double_replay(bool on) { replays = on; }

// It serves one queue.
struct channel {
  struct ibv_comp_channel channel;
  struct queue *queue;
};

EXPORT struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
  int fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
  if (fd < 0)
    return NULL;
  struct channel *channel = malloc(sizeof *channel);
  *channel = (struct channel){.channel = {.context = context, .fd = fd}};
  context_of(context)->children++;
  return &channel->channel;
}

EXPORT int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
  REQUIRE(!((struct channel *)channel)->queue);
  context_of(channel->context)->children--;
  close(channel->fd);
  free(channel);
  return 0;
}

EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int capacity, void *cq_context,
                                    struct ibv_comp_channel *channel, int vector) {
  REQUIRE(capacity > 0 && vector == 0 && !(channel && ((struct channel *)channel)->queue));
  struct queue *queue = aligned_alloc(_Alignof(struct queue), sizeof *queue);
  *queue = (struct queue){.cq = {context, channel, cq_context, .cqe = capacity}};
  while (queue->mask < (unsigned)capacity)
    queue->mask = queue->mask * 2 + 1;
  queue->entries = calloc(queue->mask + 1, sizeof *queue->entries);
  last_queue_entries = driver->rounds_queues_up ? queue->mask + 1 : (unsigned)capacity;
  pthread_spin_init(&queue->lock, PTHREAD_PROCESS_PRIVATE);
  if (channel)
    ((struct channel *)channel)->queue = queue;
  context_of(context)->children++;
  return newest_cq = ibv_cq_ex_to_cq(&queue->cq);
}

EXPORT int ibv_destroy_cq(struct ibv_cq *cq) {
  struct queue *queue = (struct queue *)cq;
  REQUIRE(queue->users == 0 && queue->unacknowledged == 0 && !queue->current);
  if (cq->channel)
    ((struct channel *)cq->channel)->queue = NULL;
  context_of(cq->context)->children--;
  free(queue->entries);
  free(queue);
  return 0;
}

EXPORT int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context) {
  eventfd_t one;
  if (eventfd_read(channel->fd, &one))
    return -1;
  struct queue *queue = ((struct channel *)channel)->queue;
  queue->unacknowledged++;
  *cq = ibv_cq_ex_to_cq(&queue->cq);
  *context = queue->cq.cq_context;
  return 0;
}

EXPORT void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {
  REQUIRE((((struct queue *)cq)->unacknowledged -= count) >= 0);
}

int req_notify_cq(struct ibv_cq *cq, int solicited_only) {
  struct queue *queue = (struct queue *)cq;
  REQUIRE(cq->channel && !solicited_only);
  pthread_spin_lock(&queue->lock);
  queue->armed = true;
  pthread_spin_unlock(&queue->lock);
  return 0;
}

static void notify(struct queue *queue) {
  if (queue->armed)
    eventfd_write(queue->cq.channel->fd, 1);
  queue->armed = false;
}

void complete(struct ibv_cq *cq, struct entry *entry) {
  struct queue *queue = (struct queue *)cq;
  if (queue->stamps)
    entry->nanoseconds = wall_clock();
  // Only these fields are valid after a failure.
  if (entry->wc.status) {
    struct ibv_wc valid = entry->wc;
    memset(&entry->wc, 0xdd, sizeof entry->wc);
    entry->wc.wr_id = valid.wr_id;
    entry->wc.status = valid.status;
    entry->wc.qp_num = valid.qp_num;
  }
  pthread_spin_lock(&queue->lock);
  REQUIRE(queue->tail - queue->head < (unsigned)cq->cqe);
  queue->entries[queue->tail++ & queue->mask] = *entry;
  if (!defers)
    queue->visible = queue->tail;
  notify(queue);
  pthread_spin_unlock(&queue->lock);
}

static void reveal(struct queue *queue) {
  if (queue->visible != queue->tail)
    notify(queue);
  queue->visible = queue->tail;
}

// A change of state is a command to the adapter, and does not overtake earlier entries.
void reveal_entries(struct ibv_cq *cq) {
  struct queue *queue = (struct queue *)cq;
  pthread_spin_lock(&queue->lock);
  reveal(queue);
  pthread_spin_unlock(&queue->lock);
}

// Adapters do this when a queue pair is destroyed.
void discard_entries(struct ibv_cq *cq, uint32_t number) {
  struct queue *queue = (struct queue *)cq;
  pthread_spin_lock(&queue->lock);
  reveal(queue);
  unsigned kept = queue->head;
  for (unsigned at = queue->head; at != queue->tail; at++)
    if (queue->entries[at & queue->mask].wc.qp_num != number)
      queue->entries[kept++ & queue->mask] = queue->entries[at & queue->mask];
  queue->visible = queue->tail = kept;
  pthread_spin_unlock(&queue->lock);
}

static struct entry *take(struct queue *queue) {
  if (queue->head == queue->visible) {
    reveal(queue);
    return NULL;
  }
  struct entry *entry = &queue->entries[queue->head++ & queue->mask];
  if (entry->sender)
    atomic_store_explicit(&entry->sender->retired, entry->sequence, memory_order_relaxed);
  return entry;
}

int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc) {
  struct queue *queue = (struct queue *)cq;
  struct entry *entry;
  int taken = 0;
  if (polls_left == 0)
    return -1;
  if (polls_left > 0)
    polls_left--;
  if (replays)
    wc[taken++] = ghost;
  pthread_spin_lock(&queue->lock);
  while (taken < count && (entry = take(queue))) {
    wc[taken++] = entry->wc;
    if (haunted && taken + 2 <= count) {
      wc[taken++] = ghost;
      wc[taken++] = (struct ibv_wc){.wr_id = ~entry->wc.wr_id, .status = IBV_WC_GENERAL_ERR};
      ghost = entry->wc;
    }
  }
  pthread_spin_unlock(&queue->lock);
  if (after_poll)
    after_poll();
  return taken;
}

static _Thread_local struct queue *polling;

static int next_poll(struct ibv_cq_ex *cq) {
  struct queue *queue = (struct queue *)cq;
  REQUIRE(polling == queue);
  bool busy = cq->read_completion_wallclock_ns && clock_is_busy();
  if (busy && driver->has_mlx5_clock)
    take(queue);
  if (!(queue->current = busy ? NULL : take(queue)))
    return busy ? EBUSY : ENOENT;
  cq->wr_id = queue->current->wc.wr_id;
  cq->status = queue->current->wc.status;
  return 0;
}

static void end_poll(struct ibv_cq_ex *cq) {
  struct queue *queue = (struct queue *)cq;
  REQUIRE(polling == queue);
  polling = NULL;
  queue->current = NULL;
  pthread_spin_unlock(&queue->lock);
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr) {
  REQUIRE(!polling && attr && attr->comp_mask == 0);
  polling = (struct queue *)cq;
  pthread_spin_lock(&polling->lock);
  int error = next_poll(cq);
  if (error)
    end_poll(cq);
  return error;
}

#define READER(type, name, value)                                                                  \
  static type read_##name(struct ibv_cq_ex *cq) {                                                  \
    const struct entry *entry = ((struct queue *)cq)->current;                                     \
    REQUIRE(entry && entry->wc.status == IBV_WC_SUCCESS);                                          \
    return value;                                                                                  \
  }

READER(enum ibv_wc_opcode, opcode, entry->wc.opcode)
READER(unsigned, wc_flags, entry->wc.wc_flags)
READER(uint32_t, byte_len, entry->wc.byte_len)
READER(__be32, imm_data, entry->wc.imm_data)
READER(uint32_t, qp_num, entry->wc.qp_num)
READER(uint32_t, src_qp, entry->wc.src_qp)
READER(uint32_t, slid, entry->wc.slid)
READER(uint8_t, sl, entry->wc.sl)
READER(uint16_t, cvlan, entry->cvlan)
READER(uint64_t, completion_ts, ticks_at(entry->nanoseconds))
READER(uint64_t, completion_wallclock_ns, entry->nanoseconds)

struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr) {
  const struct model *model = context_of(context)->model;
  uint64_t flags = attr->wc_flags;
  bool ticks = flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
  bool lids = flags & (IBV_WC_EX_WITH_SLID | IBV_WC_EX_WITH_SL);
  if (flags & ~(IBV_WC_STANDARD_FLAGS | model->fields) ||
      (ticks && lids && model->timestamps_exclude_lids))
    return refuse(EOPNOTSUPP);
  struct ibv_cq_ex *cq = (struct ibv_cq_ex *)ibv_create_cq(context, attr->cqe, attr->cq_context,
                                                           attr->channel, attr->comp_vector);
  cq->start_poll = start_poll;
  cq->next_poll = next_poll;
  cq->end_poll = end_poll;
  cq->read_opcode = read_opcode;
  cq->read_wc_flags = read_wc_flags;
#define OFFER(name, flag) cq->read_##name = flags & IBV_WC_EX_WITH_##flag ? read_##name : NULL
  OFFER(byte_len, BYTE_LEN);
  OFFER(imm_data, IMM);
  OFFER(qp_num, QP_NUM);
  OFFER(src_qp, SRC_QP);
  OFFER(slid, SLID);
  OFFER(sl, SL);
  OFFER(cvlan, CVLAN);
  OFFER(completion_ts, COMPLETION_TIMESTAMP);
  OFFER(completion_wallclock_ns, COMPLETION_TIMESTAMP_WALLCLOCK);
  ((struct queue *)cq)->stamps = ticks || cq->read_completion_wallclock_ns;
  return cq;
}
