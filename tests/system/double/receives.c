// Receive queues: a queue pair's own, and shared ones.
#include "double.h"

void receives_init(struct receives *receives, struct ibv_pd *pd, unsigned depth, int max_sge) {
  REQUIRE(max_sge <= MAX_SGE);
  *receives = (struct receives){.ring = calloc(depth + 1, sizeof(struct receive)),
                                .depth = depth,
                                .max_sge = max_sge,
                                .pd = pd};
}

void receives_flush(struct receives *receives, struct ibv_cq *cq) {
  receives->failed = true;
  while (receives->head != receives->tail) {
    uint64_t id = receives->ring[receives->head++ % receives->depth].id;
    struct ibv_wc wc = {.wr_id = id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = receives->number};
    complete(cq, &(struct entry){.wc = wc});
  }
}

static _Thread_local unsigned doorbells;

// For tests: how many calls this thread has posted receives with.
EXPORT unsigned double_receive_doorbells(void) { return doorbells; }

int receives_post(struct receives *receives, struct ibv_cq *cq, struct ibv_recv_wr *wr,
                  struct ibv_recv_wr **bad) {
  doorbells++;
  pthread_mutex_lock(&fabric);
  for (; wr; wr = wr->next) {
    if (refuses_next()) {
      *bad = wr;
      break;
    }
    REQUIRE(receives->tail - receives->head < receives->depth && wr->num_sge <= receives->max_sge);
    struct receive *receive = &receives->ring[receives->tail++ % receives->depth];
    receive->id = wr->wr_id;
    receive->count = segments_used(wr->sg_list, wr->num_sge, false);
    memcpy(receive->segments, wr->sg_list, wr->num_sge * sizeof *wr->sg_list);
  }
  if (receives->failed)
    receives_flush(receives, cq);
  resume_stalled();
  pthread_mutex_unlock(&fabric);
  return wr ? post_error(ENOMEM) : 0;
}

bool receives_fill(struct receives *receives, struct ibv_cq *cq, const char *bytes,
                   struct entry entry) {
  struct receive *receive = &receives->ring[receives->head++ % receives->depth];
  size_t rest = bytes ? entry.wc.byte_len : 0;
  for (struct ibv_sge *part = receive->segments; part < receive->segments + receive->count && rest;
       part++) {
    size_t len = rest < part->length ? rest : part->length;
    char *place = reach(receives->pd, part->lkey, part->addr, part->length, IBV_ACCESS_LOCAL_WRITE);
    REQUIRE(place && part->length > 0);
    memcpy(place, bytes, len);
    bytes += len;
    rest -= len;
  }
  entry.wc.wr_id = receive->id;
  entry.wc.status = rest ? IBV_WC_LOC_LEN_ERR : IBV_WC_SUCCESS;
  complete(cq, &entry);
  return !rest;
}

int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
  struct pair *pair = (struct pair *)qp;
  REQUIRE(bad && pair->live && pair->state != IBV_QPS_RESET && !qp->srq);
  return receives_post(&pair->own, qp->recv_cq, wr, bad);
}

int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
  REQUIRE(bad);
  return receives_post(&((struct shared *)srq)->receives, NULL, wr, bad);
}

EXPORT struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr) {
  struct shared *shared = malloc(sizeof *shared);
  shared->srq = (struct ibv_srq){.context = pd->context, .pd = pd};
  receives_init(&shared->receives, pd, attr->attr.max_wr, attr->attr.max_sge);
  adopt(pd, 1);
  return newest_srq = &shared->srq;
}

EXPORT int ibv_destroy_srq(struct ibv_srq *srq) {
  struct shared *shared = (struct shared *)srq;
  REQUIRE(shared->receives.users == 0);
  adopt(srq->pd, -1);
  free(shared->receives.ring);
  free(shared);
  return 0;
}
