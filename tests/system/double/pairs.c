// Queue pairs and their states.
#include "double.h"

struct pair pairs[MAX_PAIRS];

// A number is a place in the table under a count of creations.
static uint32_t numbers = 1;

static struct pair *vacancy(void) {
  for (int tries = 0; tries < MAX_PAIRS; tries++) {
    numbers = numbers < 0xfffffe ? numbers + 1 : 2;
    if (!pairs[numbers % MAX_PAIRS].live)
      return &pairs[numbers % MAX_PAIRS];
  }
  return refuse(ENOMEM);
}

static void hold_parents(struct pair *pair, int count) {
  adopt(pair->qp.pd, count);
  if (pair->table) {
    pair->table->users += count;
    return;
  }
  ((struct queue *)pair->qp.send_cq)->users += count;
  ((struct queue *)pair->qp.recv_cq)->users += count;
  pair->receives->users += count;
}

struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr) {
  uint32_t flags = attr->comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS ? attr->create_flags : 0;
  bool raw = attr->qp_type == IBV_QPT_RAW_PACKET,
       hashes = attr->comp_mask & IBV_QP_INIT_ATTR_RX_HASH;
  REQUIRE(attr->comp_mask & IBV_QP_INIT_ATTR_PD && !attr->sq_sig_all);
  REQUIRE(raw ? context_of(context)->model->link_layer == IBV_LINK_LAYER_ETHERNET
              : !flags && !hashes);
  REQUIRE(hashes ? attr->rwq_ind_tbl && !attr->recv_cq && attr->rx_hash_conf.rx_hash_key_len == 40
                 : attr->send_cq && attr->recv_cq);
  if (attr->cap.max_inline_data > MAX_INLINE)
    return refuse(EINVAL);
  if (raw && geteuid() != 0)
    return refuse(EPERM);
  pthread_mutex_lock(&fabric);
  struct pair *pair = vacancy();
  if (pair) {
    *pair = (struct pair){
        .qp = {context, attr->qp_context, attr->pd, attr->send_cq, attr->recv_cq, attr->srq,
               .qp_num = numbers, .qp_type = attr->qp_type},
        .cap = attr->cap,
        .waiting = calloc(attr->cap.max_send_wr + 1, sizeof *pair->waiting),
        .receives = attr->srq ? &((struct shared *)attr->srq)->receives : &pair->own,
        .table = hashes ? (struct table *)attr->rwq_ind_tbl : NULL,
        .live = true,
    };
    pthread_spin_init(&pair->lock, PTHREAD_PROCESS_PRIVATE);
    receives_init(&pair->own, attr->pd, attr->cap.max_recv_wr, attr->cap.max_recv_sge);
    pair->own.number = pair->qp.qp_num;
    pair->own.strips = flags & IBV_QP_CREATE_CVLAN_STRIPPING;
    hold_parents(pair, 1);
  }
  pthread_mutex_unlock(&fabric);
  return (struct ibv_qp *)pair;
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
  struct ibv_qp_init_attr_ex extended = {.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};
  memcpy(&extended, attr, offsetof(struct ibv_qp_init_attr_ex, comp_mask));
  return create_qp_ex(pd->context, &extended);
}

EXPORT int ibv_destroy_qp(struct ibv_qp *qp) {
  struct pair *pair = (struct pair *)qp;
  pthread_mutex_lock(&fabric);
  REQUIRE(pair->live && pair->flows == 0);
  pair->state = IBV_QPS_ERR;
  pair->head = pair->tail;
  resume_stalled();
  if (!pair->table) {
    discard_entries(qp->send_cq, qp->qp_num);
    discard_entries(qp->recv_cq, qp->qp_num);
  }
  hold_parents(pair, -1);
  free(pair->waiting);
  free(pair->own.ring);
  pair->live = false;
  pthread_mutex_unlock(&fabric);
  return 0;
}

// The caller holds the fabric's lock, and flushes the sends.
void fail_pair(struct pair *pair) {
  if (atomic_exchange(&pair->state, IBV_QPS_ERR) == IBV_QPS_ERR)
    return;
  receives_flush(&pair->own, pair->qp.recv_cq);
  if (pair->qp.srq && !flush_late(pair))
    raise_event(pair->qp.context,
                (struct ibv_async_event){.element.qp = &pair->qp,
                                         .event_type = IBV_EVENT_QP_LAST_WQE_REACHED});
}

// What each step must set (IBTA volume 1, 11.2.5.2). Nothing optional is taken.
static int attributes_for(enum ibv_qp_type type, enum ibv_qp_state state) {
  static const int masks[IBV_QPT_RAW_PACKET + 1][IBV_QPS_ERR + 1] = {
      [IBV_QPT_RC][IBV_QPS_INIT] = IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS,
      [IBV_QPT_RC][IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
      [IBV_QPT_RC][IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT |
                                  IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY,
      [IBV_QPT_UD][IBV_QPS_INIT] = IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY,
      [IBV_QPT_UD][IBV_QPS_RTS] = IBV_QP_SQ_PSN,
      [IBV_QPT_RAW_PACKET][IBV_QPS_INIT] = IBV_QP_PORT,
  };
  return IBV_QP_STATE | masks[type][state];
}

EXPORT int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
  struct pair *pair = (struct pair *)qp;
  enum ibv_qp_state to = attr->qp_state;
  pthread_mutex_lock(&fabric);
  REQUIRE(pair->live && to <= IBV_QPS_ERR && mask == attributes_for(qp->qp_type, to));
  bool allowed =
      to == IBV_QPS_ERR || to == pair->state + 1 || (to == IBV_QPS_INIT && pair->state == to);
  if (allowed && to == IBV_QPS_INIT) {
    REQUIRE(attr->port_num == 1);
    pair->attr = *attr;
  } else if (allowed && mask & IBV_QP_AV) {
    pair->attr.dest_qp_num =
        leads_here(context_of(qp->context)->model, &attr->ah_attr) ? attr->dest_qp_num : 0;
    pair->attr.ah_attr = attr->ah_attr;
    pair->attr.min_rnr_timer = attr->min_rnr_timer;
    pair->attr.max_dest_rd_atomic = attr->max_dest_rd_atomic;
  } else if (allowed && mask & IBV_QP_RETRY_CNT) {
    pair->attr.retry_cnt = attr->retry_cnt;
    pair->attr.rnr_retry = attr->rnr_retry;
    pair->attr.max_rd_atomic = attr->max_rd_atomic;
  }
  if (to == IBV_QPS_ERR)
    fail_pair(pair);
  else if (allowed)
    pair->state = to;
  reveal_entries(qp->recv_cq);
  resume_stalled();
  pthread_mutex_unlock(&fabric);
  return allowed ? 0 : EINVAL;
}

// For tests: six of a connected queue pair's attributes.
EXPORT void double_attributes(uint32_t number, uint8_t values[static 6]) {
  const struct ibv_qp_attr *attr = &pairs[number % MAX_PAIRS].attr;
  uint8_t all[] = {attr->ah_attr.grh.traffic_class,
                   attr->retry_cnt,
                   attr->rnr_retry,
                   attr->min_rnr_timer,
                   attr->max_rd_atomic,
                   attr->max_dest_rd_atomic};
  memcpy(values, all, sizeof all);
}
