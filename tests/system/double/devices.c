// The devices, their ports, clocks and events.
#define _GNU_SOURCE
#include "double.h"
#include <sys/eventfd.h>
#include <time.h>

#undef ibv_query_port
#undef ibv_get_device_list

#define TIMES (IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK)

pthread_mutex_t fabric = PTHREAD_MUTEX_INITIALIZER;

// The first three cannot connect, and come first so that a choice has to pass over them.
static struct model models[] = {
    {.device = {.name = "double_efa", .transport_type = IBV_TRANSPORT_UNSPECIFIED}},
    {.device = {.name = "double_iwarp", .transport_type = IBV_TRANSPORT_IWARP},
     .link_layer = IBV_LINK_LAYER_ETHERNET},
    {.device.name = "double_no_gid", .link_layer = IBV_LINK_LAYER_ETHERNET, .lacks_gids = true},
    {.device.name = "double_eth",
     .link_layer = IBV_LINK_LAYER_ETHERNET,
     .fields = TIMES | IBV_WC_EX_WITH_CVLAN},
    {.device.name = "double_ib", .link_layer = IBV_LINK_LAYER_INFINIBAND, .fields = TIMES},
    {.device.name = "double_picky",
     .link_layer = IBV_LINK_LAYER_INFINIBAND,
     .fields = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
     .timestamps_exclude_lids = true},
    {.device.name = "double_old", .link_layer = IBV_LINK_LAYER_UNSPECIFIED},
};

enum { MODELS = sizeof models / sizeof *models };

void misuse(const char *function, const char *condition) {
  fprintf(stderr, "libibverbs double: %s requires %s\n", function, condition);
  abort();
}

void *refuse(int error) {
  errno = error;
  return NULL;
}

struct context *context_of(struct ibv_context *context) {
  return (struct context *)((char *)context - offsetof(struct context, verbs.context));
}

static bool is_ethernet(const struct model *model) {
  return model->link_layer == IBV_LINK_LAYER_ETHERNET;
}

EXPORT struct ibv_device **ibv_get_device_list(int *count) {
  struct ibv_device **list = calloc(MODELS + 1, sizeof *list);
  for (int index = 0; index < MODELS; index++)
    list[index] = &models[index].device;
  if (count)
    *count = MODELS;
  return list;
}

EXPORT void ibv_free_device_list(struct ibv_device **list) { free(list); }

EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
  struct model *model = context_of(context)->model;
  *attr = (struct ibv_device_attr){
      .node_guid = gid_of(model, 0).global.interface_id,
      .vendor_id = driver->vendor_id,
      .device_cap_flags =
          is_ethernet(model) ? IBV_DEVICE_MANAGED_FLOW_STEERING | IBV_DEVICE_MEM_WINDOW_TYPE_2B : 0,
      .max_qp_wr = 1 << 15,
      .max_sge = MAX_SGE,
      .max_cqe = 1 << 22,
      .max_qp_rd_atom = 16,
      .max_qp_init_rd_atom = 16,
      .atomic_cap = model->fields ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE,
      .max_ah = 1 << 16,
      .max_srq = model->fields ? 1 << 16 : 0,
      .phys_port_cnt = 1,
  };
  return 0;
}

static int query_device_ex(struct ibv_context *context,
                           const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *attr, size_t size) {
  REQUIRE(!input && size <= sizeof *attr);
  struct ibv_device_attr_ex all = {.completion_timestamp_mask = CLOCK_MASK,
                                   .hca_core_clock = CLOCK_KHZ};
  ibv_query_device(context, &all.orig_attr);
  if (is_ethernet(context_of(context)->model)) {
    all.raw_packet_caps = IBV_RAW_PACKET_CAP_CVLAN_STRIPPING;
    all.rss_caps.supported_qpts = 1 << IBV_QPT_RAW_PACKET;
    all.max_wq_type_rq = 256;
  } else {
    // The Omni-Path VNIC.
    all.device_cap_flags_ex = 1ull << 35;
  }
  memcpy(attr, &all, size);
  return 0;
}

static _Atomic uint64_t skipped;
static uint64_t wraps_at;

uint64_t wall_clock(void) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec + skipped;
}

// The counters wrap an hour after the start.
__attribute__((constructor)) static void start_clock(void) {
  wraps_at = wall_clock() + 3600000000000ull;
}

uint64_t ticks_at(uint64_t nanoseconds) {
  return (uint64_t)((__int128)(int64_t)(nanoseconds - wraps_at) * CLOCK_KHZ / 1000000) & CLOCK_MASK;
}

// For tests: moves every clock on.
EXPORT void double_skip_seconds(unsigned seconds) { skipped += seconds * 1000000000ull; }

static int query_rt_values(struct ibv_context *context, struct ibv_values_ex *values) {
  REQUIRE(context && values->comp_mask == IBV_VALUES_MASK_RAW_CLOCK);
  values->raw_clock = (struct timespec){.tv_nsec = ticks_at(wall_clock())};
  return 0;
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device) {
  int events = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
  if (events < 0)
    return NULL;
  struct context *context = calloc(1, sizeof *context);
  struct verbs_context *verbs = &context->verbs;
  context->model = (struct model *)device;
  pthread_mutex_init(&context->events_lock, NULL);
  context->events_end = &context->events;
  verbs->context = (struct ibv_context){
      .device = device,
      .async_fd = events,
      .ops = {.alloc_mw = alloc_mw,
              .dealloc_mw = dealloc_mw,
              .poll_cq = poll_cq,
              .req_notify_cq = req_notify_cq,
              .post_send = post_send,
              .post_recv = post_recv,
              .post_srq_recv = post_srq_recv},
  };
  if (context->model->fields) {
    verbs->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
    verbs->sz = sizeof *verbs;
    verbs->query_device_ex = query_device_ex;
    verbs->create_cq_ex = create_cq_ex;
    verbs->create_qp_ex = create_qp_ex;
    verbs->query_rt_values = query_rt_values;
    if (is_ethernet(context->model))
      offer_frames(verbs);
  } else {
    // There is no table, so whoever reads one must crash.
    memset(verbs, 0xdd, offsetof(struct verbs_context, context));
  }
  context->model->open = context;
  return &verbs->context;
}

EXPORT int ibv_close_device(struct ibv_context *verbs) {
  struct context *context = context_of(verbs);
  REQUIRE(context->children == 0 && context->unacknowledged == 0);
  close(verbs->async_fd);
  for (struct event *event = context->events, *next; event; event = next) {
    next = event->next;
    free(event);
  }
  free(context);
  return 0;
}

EXPORT int ibv_query_port(struct ibv_context *context, uint8_t port,
                          struct _compat_ibv_port_attr *attr) {
  struct model *model = context_of(context)->model;
  REQUIRE(port == 1);
  *(struct ibv_port_attr *)attr = (struct ibv_port_attr){
      .state = IBV_PORT_ACTIVE,
      .active_mtu = is_ethernet(model) ? IBV_MTU_1024 : IBV_MTU_4096,
      .gid_tbl_len = 6,
      .max_msg_sz = driver->max_msg_sz,
      .lid = is_ethernet(model) ? 0 : PORT_LID,
      .link_layer = model->link_layer,
  };
  return 0;
}

static atomic_bool hides_foreign_gids;

// For tests: takes 198.51.100.1 out of the GID table, or puts it back.
EXPORT void double_hide_foreign_gids(bool hide) { hides_foreign_gids = hide; }

// Ethernet has three addresses, each for RoCE v1 and then v2. As in the kernel's table, not all are
// this network namespace's: a link-local one, 198.51.100.1 of some other, and 127.0.0.1 of this
// one.
union ibv_gid gid_of(const struct model *model, int index) {
  union ibv_gid link_local = {.raw = {0xfe, 0x80, [8] = 2, [15] = 1 + (model - models)}};
  union ibv_gid foreign = {.raw = {[10] = 0xff, 0xff, 198, 51, 100, 1}};
  union ibv_gid own = {.raw = {[10] = 0xff, 0xff, 127, 0, 0, 1}};
  return index < 2 ? link_local : index < 4 ? foreign : own;
}

EXPORT ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                                    size_t room, uint32_t flags, size_t size) {
  struct model *model = context_of(context)->model;
  unsigned count = model->lacks_gids ? 0 : is_ethernet(model) ? 6 : 1;
  struct ibv_gid_entry *entry = entries;
  REQUIRE(room >= count && flags == 0 && size == sizeof *entries);
  for (unsigned index = 0; index < count; index++) {
    if (hides_foreign_gids && index / 2 == 1)
      continue;
    *entry = (struct ibv_gid_entry){.gid = gid_of(model, index), .gid_index = index, .port_num = 1};
    if (is_ethernet(model)) {
      entry->gid_type = index % 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
      entry->ndev_ifindex = 1;
    }
    entry++;
  }
  return entry - entries;
}

// InfiniBand delivers by LID, and Ethernet by a routable RoCE v2 GID. A peer takes packets only
// from the GID that it was told of, which for two ends on one port is also their destination.
bool leads_here(const struct model *model, const struct ibv_ah_attr *address) {
  REQUIRE(address->port_num == 1);
  if (!is_ethernet(model))
    return address->dlid == PORT_LID;
  int source = address->grh.sgid_index;
  union ibv_gid own = gid_of(model, source);
  REQUIRE(address->is_global && (source == 3 || source == 5) && address->grh.hop_limit > 1);
  return !memcmp(&address->grh.dgid, &own, sizeof own);
}

EXPORT int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 key) {
  REQUIRE(context && port == 1);
  if (key == htobe16(0x8001) && !is_ethernet(context_of(context)->model))
    return 1;
  return key == 0xffff ? 0 : -1;
}

void raise_event(struct ibv_context *context, struct ibv_async_event event) {
  struct context *own = context_of(context);
  struct event *last = malloc(sizeof *last);
  *last = (struct event){.event = event};
  pthread_mutex_lock(&own->events_lock);
  *own->events_end = last;
  own->events_end = &last->next;
  pthread_mutex_unlock(&own->events_lock);
  REQUIRE(eventfd_write(context->async_fd, 1) == 0);
}

// For tests: an event on port 1 of the device called `name`, which must be open.
EXPORT void double_raise_event(const char *name, enum ibv_event_type type) {
  for (struct model *model = models; model < models + MODELS; model++)
    if (!strcmp(model->device.name, name))
      raise_event(&model->open->verbs.context,
                  (struct ibv_async_event){.element.port_num = 1, .event_type = type});
}

static _Thread_local struct context *event_source;

EXPORT int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
  eventfd_t one;
  if (eventfd_read(context->async_fd, &one))
    return -1;
  event_source = context_of(context);
  pthread_mutex_lock(&event_source->events_lock);
  struct event *first = event_source->events;
  if (!(event_source->events = first->next))
    event_source->events_end = &event_source->events;
  pthread_mutex_unlock(&event_source->events_lock);
  *event = first->event;
  free(first);
  event_source->unacknowledged++;
  return 0;
}

EXPORT void ibv_ack_async_event(struct ibv_async_event *event) {
  REQUIRE(event && event_source->unacknowledged-- > 0);
}
