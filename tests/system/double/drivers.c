// The habits of real drivers, as their sources in rdma-core and Linux show them.
#include "double.h"
#include <infiniband/mlx5dv.h>

static const struct driver drivers[] = {
    {.name = "plain", .max_msg_sz = 1u << 31},
    {.name = "mlx5",
     .vendor_id = 0x02c9,
     .max_msg_sz = 1 << 30,
     .rounds_queues_up = true,
     .has_mlx5_clock = true},
    {.name = "irdma",
     .vendor_id = 0x8086,
     .max_msg_sz = 1 << 30,
     .reads_first_segment = true,
     .sends_first_segment = true},
    // cxgb4 has both of these habits too, and siw the second.
    {.name = "erdma",
     .vendor_id = 0x1ded,
     .max_msg_sz = 1u << 31,
     .reads_first_segment = true,
     .negates_errors = true},
};

const struct driver *driver = drivers;

__attribute__((constructor)) static void choose_driver(void) {
  const char *name = getenv("DOUBLE_DRIVER");
  const struct driver *end = drivers + sizeof drivers / sizeof *drivers;
  while (name && driver < end && strcmp(driver->name, name))
    driver++;
  REQUIRE(driver < end);
}

int segments_used(const struct ibv_sge *list, int count, bool sending) {
  // Only irdma checks the list for null.
  if (count > 0 || !driver->reads_first_segment || (!list && driver->sends_first_segment))
    return count;
  uint32_t length = ((const volatile struct ibv_sge *)list)->length;
  return sending && driver->sends_first_segment && length > 0;
}

int post_error(int error) { return driver->negates_errors ? -error : error; }

static _Thread_local int busy_calls;

// For tests: this thread's next `count` looks at the clock find it being adjusted.
EXPORT void double_be_busy(int count) { busy_calls = count; }

bool clock_is_busy(void) { return busy_calls > 0 && busy_calls--; }

EXPORT bool mlx5dv_is_supported(struct ibv_device *device) {
  return driver->has_mlx5_clock &&
         ((struct model *)device)->fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
}

EXPORT int mlx5dv_get_clock_info(struct ibv_context *context, struct mlx5dv_clock_info *clock) {
  REQUIRE(mlx5dv_is_supported(context->device));
  if (clock_is_busy())
    return EBUSY;
  uint64_t now = wall_clock();
  *clock = (struct mlx5dv_clock_info){.nsec = now,
                                      .last_cycles = ticks_at(now),
                                      .mult = (1000000ull << 29) / CLOCK_KHZ,
                                      .shift = 29,
                                      .mask = CLOCK_MASK};
  return 0;
}
