// The baseline for our own cost: 64-byte inline WRITEs, each posted and signalled singly, with
// DEPTH of them in flight. Prints the nanoseconds for each, and how many there were.
//
//   bare_loop DEPTH SECONDS
//
// It runs on the libibverbs double's first InfiniBand device.
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

enum { SIZE = 64, POLL_BATCH = 32, LID = 7 };

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static void connect_to(struct ibv_qp *pair, uint32_t peer) {
  struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT,
                             .port_num = 1,
                             .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                             .dest_qp_num = peer,
                             .path_mtu = IBV_MTU_4096,
                             .ah_attr = {.dlid = LID, .port_num = 1}};
  CHECK(!ibv_modify_qp(pair, &attr,
                       IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
  attr.qp_state = IBV_QPS_RTR;
  CHECK(!ibv_modify_qp(pair, &attr,
                       IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                           IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
  attr.qp_state = IBV_QPS_RTS;
  CHECK(!ibv_modify_qp(pair, &attr,
                       IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT |
                           IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY));
}

int main(int count, char **arguments) {
  CHECK(count == 3);
  unsigned depth = atoi(arguments[1]);
  double seconds = atof(arguments[2]);
  struct ibv_device **device = ibv_get_device_list(NULL);
  while (strcmp((*device)->name, "double_ib"))
    device++;
  struct ibv_context *context = ibv_open_device(*device);
  struct ibv_pd *pd = ibv_alloc_pd(context);
  struct ibv_cq *cq = ibv_create_cq(context, depth, NULL, NULL, 0);
  char *memory = aligned_alloc(SIZE, (depth + 1) * SIZE);
  struct ibv_mr *mr =
      ibv_reg_mr(pd, memory, (depth + 1) * SIZE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  struct ibv_qp_init_attr init = {
      .send_cq = cq, .recv_cq = cq, .cap = {depth, 1, 1, 1, SIZE}, .qp_type = IBV_QPT_RC};
  struct ibv_qp *pair = ibv_create_qp(pd, &init), *peer = ibv_create_qp(pd, &init);
  connect_to(pair, peer->qp_num);
  connect_to(peer, pair->qp_num);

  struct ibv_sge sge = {.length = SIZE, .lkey = mr->lkey};
  struct ibv_send_wr *bad, wr = {.sg_list = &sge,
                                 .num_sge = 1,
                                 .opcode = IBV_WR_RDMA_WRITE,
                                 .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
                                 .wr.rdma = {(uintptr_t)memory + depth * SIZE, mr->rkey}};
  struct ibv_wc entries[POLL_BATCH];
  unsigned long posted = 0, done = 0, place = 0;
  double start = now(), elapsed;
  do {
    for (unsigned long goal = done + 65536; done < goal;) {
      for (; posted - done < depth; posted++) {
        sge.addr = (uintptr_t)memory + place * SIZE;
        wr.wr_id = place;
        place = place + 1 < depth ? place + 1 : 0;
        CHECK(!ibv_post_send(pair, &wr, &bad));
      }
      int taken = ibv_poll_cq(cq, POLL_BATCH, entries);
      for (int index = 0; index < taken; index++)
        CHECK(entries[index].status == IBV_WC_SUCCESS);
      done += taken;
    }
  } while ((elapsed = now() - start) < seconds);
  printf("{\"ns_per_op\":%f,\"operations\":%lu}\n", elapsed * 1e9 / done, done);
  return 0;
}
