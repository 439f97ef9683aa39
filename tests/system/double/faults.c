// Failures and awkward timings that tests ask for.
#include "double.h"

struct ibv_cq *_Atomic newest_cq;
struct ibv_srq *_Atomic newest_srq;
_Thread_local int polls_left = -1;
_Thread_local void (*after_poll)(void);
static _Thread_local bool flushes_late;

// For tests: this thread's plain polls fail after `count` more, until this is called with -1.
EXPORT void double_fail_polls_after(int count) { polls_left = count; }

// For tests: this thread's plain polls call `hook` before they return, unless it is null.
EXPORT void double_after_poll(void (*hook)(void)) { after_poll = hook; }

// For tests: a queue pair that this thread fails is in the middle of filling a shared receive.
EXPORT void double_flush_late(bool on) { flushes_late = on; }

// For tests: an event of the newest completion queue, of the newest shared receive queue, or else
// of the queue pair called `number`. Nothing is flushed.
EXPORT void double_raise_queue_event(enum ibv_event_type type, uint32_t number) {
  struct ibv_async_event event = {.element.qp = &pairs[number % MAX_PAIRS].qp, .event_type = type};
  if (type == IBV_EVENT_CQ_ERR)
    event.element.cq = newest_cq;
  else if (type == IBV_EVENT_SRQ_ERR)
    event.element.srq = newest_srq;
  raise_event(newest_cq->context, event);
}

struct late_flush {
  uint64_t id;
  uint32_t number;
};

static void *finish_flush(void *argument) {
  struct late_flush *flush = argument;
  struct pair *pair = &pairs[flush->number % MAX_PAIRS];
  usleep(20000);
  pthread_mutex_lock(&fabric);
  // If the queue pair has been destroyed meanwhile, the receive never completes.
  if (pair->live && pair->qp.qp_num == flush->number) {
    struct ibv_wc wc = {.wr_id = flush->id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = flush->number};
    complete(pair->qp.recv_cq, &(struct entry){.wc = wc});
    raise_event(pair->qp.context,
                (struct ibv_async_event){.element.qp = &pair->qp,
                                         .event_type = IBV_EVENT_QP_LAST_WQE_REACHED});
  }
  pthread_mutex_unlock(&fabric);
  free(flush);
  return NULL;
}

// Adapters flush the shared receive that a failed queue pair had taken some time after the call
// that failed it, and only then raise the event. The caller holds the fabric's lock.
bool flush_late(struct pair *pair) {
  struct receives *receives = pair->receives;
  if (!flushes_late || receives->head == receives->tail)
    return false;
  struct late_flush *flush = malloc(sizeof *flush);
  flush->id = receives->ring[receives->head++ % receives->depth].id;
  flush->number = pair->qp.qp_num;
  pthread_t thread;
  REQUIRE(pthread_create(&thread, NULL, finish_flush, flush) == 0 && pthread_detach(thread) == 0);
  return true;
}
