// Work queues, hashing and flow rules. Each frame that is sent comes back in on the same port.
#include "double.h"

static struct flow {
  struct ibv_flow flow;
  struct pair *pair;
  bool everything;
  uint8_t destination[6];
  struct flow *next;
} * flows;

static int post_wq_recv(struct ibv_wq *wq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
  REQUIRE(bad && wq->state != IBV_WQS_RESET);
  return receives_post(&((struct work_queue *)wq)->receives, wq->cq, wr, bad);
}

static struct ibv_wq *create_wq(struct ibv_context *context, struct ibv_wq_init_attr *attr) {
  REQUIRE(attr->wq_type == IBV_WQT_RQ);
  struct work_queue *queue = malloc(sizeof *queue);
  // The caller must set up the count of events.
  queue->wq = (struct ibv_wq){context, .pd = attr->pd, .cq = attr->cq, .post_recv = post_wq_recv,
                              .events_completed = -1};
  receives_init(&queue->receives, attr->pd, attr->max_wr, attr->max_sge);
  queue->receives.strips =
      attr->comp_mask & IBV_WQ_INIT_ATTR_FLAGS && attr->create_flags & IBV_WQ_FLAGS_CVLAN_STRIPPING;
  adopt(attr->pd, 1);
  ((struct queue *)attr->cq)->users++;
  return &queue->wq;
}

static int modify_wq(struct ibv_wq *wq, struct ibv_wq_attr *attr) {
  REQUIRE(attr->attr_mask == IBV_WQ_ATTR_STATE);
  pthread_mutex_lock(&fabric);
  if ((wq->state = attr->wq_state) == IBV_WQS_ERR)
    receives_flush(&((struct work_queue *)wq)->receives, wq->cq);
  pthread_mutex_unlock(&fabric);
  return 0;
}

static int destroy_wq(struct ibv_wq *wq) {
  struct work_queue *queue = (struct work_queue *)wq;
  REQUIRE(queue->receives.users == 0 && wq->events_completed == 0);
  adopt(wq->pd, -1);
  ((struct queue *)wq->cq)->users--;
  free(queue->receives.ring);
  free(queue);
  return 0;
}

static struct ibv_rwq_ind_table *create_table(struct ibv_context *context,
                                              struct ibv_rwq_ind_table_init_attr *attr) {
  unsigned size = 1u << attr->log_ind_tbl_size;
  struct table *table = malloc(sizeof *table + size * sizeof *table->queues);
  *table = (struct table){.table.context = context, .size = size};
  for (unsigned index = 0; index < size; index++)
    (table->queues[index] = (struct work_queue *)attr->ind_tbl[index])->receives.users++;
  return &table->table;
}

static int destroy_table(struct ibv_rwq_ind_table *raw) {
  struct table *table = (struct table *)raw;
  REQUIRE(table->users == 0);
  for (unsigned index = 0; index < table->size; index++)
    table->queues[index]->receives.users--;
  free(table);
  return 0;
}

static struct ibv_flow *create_flow(struct ibv_qp *qp, struct ibv_flow_attr *attr) {
  REQUIRE(qp->qp_type == IBV_QPT_RAW_PACKET && attr->port == 1);
  struct flow *flow = malloc(sizeof *flow);
  *flow = (struct flow){.flow.context = qp->context,
                        .pair = (struct pair *)qp,
                        .everything = attr->type == IBV_FLOW_ATTR_SNIFFER};
  if (flow->everything) {
    REQUIRE(attr->num_of_specs == 0 && attr->size == sizeof *attr);
  } else {
    const struct ibv_flow_spec_eth *spec = (void *)(attr + 1);
    const struct ibv_flow_eth_filter mask = {.dst_mac = {0xff, 0xff, 0xff, 0xff, 0xff, 0xff}};
    REQUIRE(attr->num_of_specs == 1 && attr->size == sizeof *attr + sizeof *spec);
    REQUIRE(spec->type == IBV_FLOW_SPEC_ETH && spec->size == sizeof *spec &&
            !memcmp(&spec->mask, &mask, sizeof mask));
    memcpy(flow->destination, spec->val.dst_mac, 6);
  }
  pthread_mutex_lock(&fabric);
  flow->pair->flows++;
  flow->next = flows;
  flows = flow;
  pthread_mutex_unlock(&fabric);
  return &flow->flow;
}

static int destroy_flow(struct ibv_flow *raw) {
  pthread_mutex_lock(&fabric);
  struct flow **link = &flows, *flow = (struct flow *)raw;
  while (*link != flow)
    link = &(*link)->next;
  *link = flow->next;
  flow->pair->flows--;
  pthread_mutex_unlock(&fabric);
  free(flow);
  return 0;
}

void offer_frames(struct verbs_context *verbs) {
  verbs->create_wq = create_wq;
  verbs->modify_wq = modify_wq;
  verbs->destroy_wq = destroy_wq;
  verbs->create_rwq_ind_table = create_table;
  verbs->destroy_rwq_ind_table = destroy_table;
  verbs->ibv_create_flow = create_flow;
  verbs->ibv_destroy_flow = destroy_flow;
}

static void deliver(struct pair *pair, const uint8_t *frame, size_t len) {
  size_t tag_len = len >= 18 && frame[12] == 0x81 && frame[13] == 0 ? 4 : 0;
  struct receives *receives = &pair->own;
  struct ibv_cq *cq = pair->qp.recv_cq;
  if (pair->table) {
    // The last bytes of the two IPv4 addresses.
    unsigned hash = len >= tag_len + 34 ? frame[tag_len + 29] ^ frame[tag_len + 33] : 0;
    struct work_queue *queue = pair->table->queues[hash % pair->table->size];
    receives = &queue->receives;
    cq = queue->wq.cq;
  }
  if (receives->head == receives->tail)
    return;
  size_t stripped = receives->strips ? tag_len : 0;
  char *bytes = memcpy(malloc(len), frame, 12);
  memcpy(bytes + 12, frame + 12 + stripped, len - 12 - stripped);
  struct entry entry = {
      .wc = {.opcode = IBV_WC_RECV, .byte_len = len - stripped, .qp_num = pair->qp.qp_num},
      .cvlan = stripped ? frame[14] << 8 | frame[15] : 0};
  receives_fill(receives, cq, bytes, entry);
  free(bytes);
}

void carry_frame(struct pair *sender, const char *frame, size_t len) {
  REQUIRE(len >= 14);
  for (struct flow *flow = flows; flow; flow = flow->next)
    if (flow->pair != sender && (flow->everything || !memcmp(flow->destination, frame, 6)))
      deliver(flow->pair, (const uint8_t *)frame, len);
}
