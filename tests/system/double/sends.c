// Carries requests out.
#include "double.h"

// Not a status: the request must wait for its peer.
enum { STALLED = -1 };

static struct pair *stalled;
static _Thread_local int posts_left = -1;
static _Thread_local bool refusal_lasts;

// For tests: this thread's posting takes `count` more requests, and then refuses one, or all until
// this is called with -1.
EXPORT void double_refuse_after(int count, bool lasting) {
  posts_left = count;
  refusal_lasts = lasting;
}

bool refuses_next(void) {
  if (posts_left < 0 || posts_left-- > 0)
    return false;
  posts_left = refusal_lasts ? 0 : -1;
  return true;
}

static _Thread_local unsigned fences, doorbells, signalled;

// For tests: how many calls this thread has posted requests with, and how many of those requests
// asked for a completion. On an adapter each is a transaction on the bus.
EXPORT unsigned double_send_doorbells(void) { return doorbells; }
EXPORT unsigned double_signalled_sends(void) { return signalled; }

// For tests: how many fenced requests this thread has posted. Requests never overlap here.
EXPORT unsigned double_fences(void) { return fences; }

static size_t length_of(const struct ibv_send_wr *wr) {
  size_t len = 0;
  for (int index = 0; index < wr->num_sge; index++)
    len += wr->sg_list[index].length;
  return len;
}

static void copy(struct pair *pair, const struct ibv_send_wr *wr, char *other, bool inwards) {
  for (const struct ibv_sge *part = wr->sg_list; part < wr->sg_list + wr->num_sge; part++) {
    char *own = wr->send_flags & IBV_SEND_INLINE
                    ? (char *)(uintptr_t)part->addr
                    : reach(pair->qp.pd, part->lkey, part->addr, part->length,
                            inwards ? IBV_ACCESS_LOCAL_WRITE : 0);
    REQUIRE(own && part->length > 0);
    memmove(inwards ? own : other, inwards ? other : own, part->length);
    other += part->length;
  }
}

static struct pair *pair_called(uint32_t number) {
  struct pair *pair = &pairs[number % MAX_PAIRS];
  return number && pair->qp.qp_num == number && pair->state != IBV_QPS_ERR ? pair : NULL;
}

static bool access_memory(struct pair *pair, struct pair *peer, const struct ibv_send_wr *wr) {
  bool reads = wr->opcode == IBV_WR_RDMA_READ;
  unsigned access = reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
  if (wr->num_sge == 0)
    return true;
  char *remote =
      reach_remotely(peer, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, length_of(wr), access);
  if (!remote || !(peer->attr.qp_access_flags & access))
    return false;
  copy(pair, wr, remote, reads);
  return true;
}

static bool change_word(struct pair *pair, struct pair *peer, const struct ibv_send_wr *wr) {
  uint64_t address = wr->wr.atomic.remote_addr, found = wr->wr.atomic.compare_add;
  REQUIRE(length_of(wr) == 8 && address % 8 == 0);
  _Atomic uint64_t *word =
      (void *)reach_remotely(peer, wr->wr.atomic.rkey, address, 8, IBV_ACCESS_REMOTE_ATOMIC);
  if (!word || !(peer->attr.qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC))
    return false;
  if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
    found = atomic_fetch_add(word, found);
  else
    atomic_compare_exchange_strong(word, &found, wr->wr.atomic.swap);
  copy(pair, wr, (char *)&found, true);
  return true;
}

// The request's bytes after `room` undefined ones. The caller frees them.
static char *gather(struct pair *pair, const struct ibv_send_wr *wr, size_t room) {
  char *bytes = memset(malloc(room + length_of(wr) + 1), 0xdd, room);
  copy(pair, wr, bytes + room, false);
  return bytes;
}

static struct entry arrival(struct pair *at, const struct ibv_send_wr *wr) {
  bool writes = wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  return (struct entry){
      .wc = {
          .opcode = writes ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
          .byte_len = length_of(wr),
          .imm_data = wr->imm_data,
          .qp_num = at->qp.qp_num,
          .wc_flags = writes || wr->opcode == IBV_WR_SEND_WITH_IMM ? IBV_WC_WITH_IMM : 0,
      }};
}

static bool has_receive(struct pair *pair) { return pair->receives->head != pair->receives->tail; }

static int send_reliably(struct pair *pair, const struct ibv_send_wr *wr) {
  struct pair *peer = pair_called(pair->attr.dest_qp_num);
  bool sends = wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM;
  bool needs_receive = sends || wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  if (!peer)
    return IBV_WC_RETRY_EXC_ERR;
  if (peer->state < IBV_QPS_RTR)
    return STALLED;
  // No time passes here, so any limited number of retries is used up at once.
  if (needs_receive && !has_receive(peer))
    return pair->attr.rnr_retry == 7 ? STALLED : IBV_WC_RNR_RETRY_EXC_ERR;
  if (length_of(wr) > driver->max_msg_sz)
    return IBV_WC_LOC_LEN_ERR;
  if (!sends &&
      !(wr->opcode >= IBV_WR_ATOMIC_CMP_AND_SWP ? change_word : access_memory)(pair, peer, wr)) {
    fail_pair(peer);
    raise_event(peer->qp.context, (struct ibv_async_event){.element.qp = &peer->qp,
                                                           .event_type = IBV_EVENT_QP_ACCESS_ERR});
    return IBV_WC_REM_ACCESS_ERR;
  }
  char *bytes = sends ? gather(pair, wr, 0) : NULL;
  bool fits =
      !needs_receive || receives_fill(peer->receives, peer->qp.recv_cq, bytes, arrival(peer, wr));
  free(bytes);
  if (!fits)
    fail_pair(peer);
  return fits ? IBV_WC_SUCCESS : IBV_WC_REM_INV_REQ_ERR;
}

static void send_datagram(struct pair *pair, const struct ibv_send_wr *wr) {
  const struct model *model = context_of(pair->qp.context)->model;
  const struct handle *handle = (struct handle *)wr->wr.ud.ah;
  struct pair *peer = pair_called(wr->wr.ud.remote_qpn);
  REQUIRE(handle->ah.pd == pair->qp.pd);
  if (!leads_here(model, &handle->attr) || !peer || peer->qp.qp_type != IBV_QPT_UD ||
      peer->attr.qkey != wr->wr.ud.remote_qkey || peer->attr.pkey_index != pair->attr.pkey_index ||
      !has_receive(peer))
    return;
  char *bytes = gather(pair, wr, GRH_LEN);
  struct entry entry = arrival(peer, wr);
  entry.wc.byte_len += GRH_LEN;
  entry.wc.src_qp = pair->qp.qp_num;
  entry.wc.slid = PORT_LID;
  entry.wc.sl = handle->attr.sl;
  if (handle->attr.is_global) {
    union ibv_gid source = gid_of(model, handle->attr.grh.sgid_index);
    entry.wc.wc_flags |= IBV_WC_GRH;
    // RoCE v2 puts an IPv4 header in the second half.
    if (model->link_layer == IBV_LINK_LAYER_ETHERNET) {
      bytes[20] = 0x45;
      memcpy(bytes + 32, source.raw + 12, 4);
    } else {
      bytes[0] = 0x60;
      memcpy(bytes + 8, source.raw, 16);
    }
  }
  REQUIRE(receives_fill(peer->receives, peer->qp.recv_cq, bytes, entry));
  free(bytes);
}

static int execute(struct pair *pair, const struct ibv_send_wr *wr) {
  if (pair->state == IBV_QPS_ERR)
    return IBV_WC_WR_FLUSH_ERR;
  if (wr->opcode == IBV_WR_BIND_MW || wr->opcode == IBV_WR_LOCAL_INV) {
    bind_or_invalidate(pair, wr);
    return IBV_WC_SUCCESS;
  }
  if (pair->qp.qp_type == IBV_QPT_RC)
    return send_reliably(pair, wr);
  if (pair->qp.qp_type == IBV_QPT_UD) {
    REQUIRE(wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM);
    send_datagram(pair, wr);
  } else {
    REQUIRE(wr->opcode == IBV_WR_SEND);
    char *frame = gather(pair, wr, 0);
    carry_frame(pair, frame, length_of(wr));
    free(frame);
  }
  return IBV_WC_SUCCESS;
}

static void finish(struct pair *pair, const struct ibv_send_wr *wr, unsigned sequence, int status) {
  if (status || wr->send_flags & IBV_SEND_SIGNALED)
    complete(
        pair->qp.send_cq,
        &(struct entry){.wc = {.wr_id = wr->wr_id, .status = status, .qp_num = pair->qp.qp_num},
                        .sender = pair,
                        .sequence = sequence});
}

// The caller holds the fabric's lock. A request leaves the line only once it has completed, so
// that none overtakes it.
void advance(struct pair *pair) {
  pthread_spin_lock(&pair->lock);
  for (; pair->head != pair->tail; pair->head++) {
    struct request *request = &pair->waiting[pair->head % pair->cap.max_send_wr];
    int status = execute(pair, &request->wr);
    if (status == STALLED)
      break;
    finish(pair, &request->wr, request->sequence, status);
    if (status)
      fail_pair(pair);
  }
  if (pair->head != pair->tail && !pair->stalled) {
    pair->stalled = true;
    pair->next_stalled = stalled;
    stalled = pair;
  }
  pthread_spin_unlock(&pair->lock);
}

void resume_stalled(void) {
  struct pair *next = stalled;
  stalled = NULL;
  for (struct pair *pair; (pair = next);) {
    next = pair->next_stalled;
    pair->stalled = false;
    advance(pair);
  }
}

static bool execute_at_once(struct pair *pair, const struct ibv_send_wr *wr) {
  if (pair->head != pair->tail || pair->state != IBV_QPS_RTS ||
      length_of(wr) > driver->max_msg_sz ||
      (wr->opcode != IBV_WR_RDMA_WRITE && wr->opcode != IBV_WR_RDMA_READ))
    return false;
  struct pair *peer = pair_called(pair->attr.dest_qp_num);
  return peer && peer->state >= IBV_QPS_RTR && access_memory(pair, peer, wr);
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
  struct pair *pair = (struct pair *)qp;
  bool queued = false;
  pthread_spin_lock(&pair->lock);
  REQUIRE(pair->live && pair->state >= IBV_QPS_RTS);
  doorbells++;
  for (; wr; wr = wr->next) {
    if (refuses_next()) {
      *bad = wr;
      break;
    }
    REQUIRE(pair->posted++ - atomic_load_explicit(&pair->retired, memory_order_relaxed) <
            pair->cap.max_send_wr);
    REQUIRE((unsigned)wr->num_sge <= pair->cap.max_send_sge);
    REQUIRE(!(wr->send_flags & IBV_SEND_INLINE) ||
            (wr->opcode < IBV_WR_RDMA_READ && length_of(wr) <= pair->cap.max_inline_data));
    fences += wr->send_flags & IBV_SEND_FENCE;
    signalled += (wr->send_flags & IBV_SEND_SIGNALED) != 0;
    int count = segments_used(wr->sg_list, wr->num_sge, true);
    if (count == wr->num_sge && execute_at_once(pair, wr)) {
      finish(pair, wr, pair->posted, IBV_WC_SUCCESS);
      continue;
    }
    struct request *request = &pair->waiting[pair->tail++ % pair->cap.max_send_wr];
    request->wr = *wr;
    request->wr.sg_list = memcpy(request->segments, wr->sg_list, count * sizeof *wr->sg_list);
    request->wr.num_sge = count;
    request->sequence = pair->posted;
    queued = true;
  }
  pthread_spin_unlock(&pair->lock);
  if (queued) {
    pthread_mutex_lock(&fabric);
    advance(pair);
    // A refusal fails the peer, whose own requests may be waiting.
    resume_stalled();
    pthread_mutex_unlock(&fabric);
  }
  return wr ? post_error(ENOMEM) : 0;
}
