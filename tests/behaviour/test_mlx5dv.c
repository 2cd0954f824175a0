/* The small calls and switches of mlx5. */
#include <infiniband/mlx5dv.h>

#include "dca_fixture.h"

#define RESERVED_QPNS 5000 /* More than one block of numbers. */

TEST(the_device_opens_but_not_for_devx)
{
	struct {
		struct mlx5dv_context_attr attr;
		void *fds; /* A newer header's last member. */
	} with_descriptors = { .attr.comp_mask = 1 };
	struct ibv_device *device = new_context()->device;
	struct ibv_context *context =
		own(OBJECT_CONTEXT, mlx5dv_open_device(device, &(struct mlx5dv_context_attr){ 0 }));
	struct endpoint *endpoint = endpoint_open((struct options){ .context = context });

	assert_true(mlx5dv_is_supported(device));
	expect_traffic((struct pair){ endpoint, endpoint });
	own(OBJECT_CONTEXT, mlx5dv_open_device(device, &with_descriptors.attr));
	expect_refused(mlx5dv_open_device(
			       device,
			       &(struct mlx5dv_context_attr){ .flags = MLX5DV_CONTEXT_FLAGS_DEVX }),
		       EOPNOTSUPP);
	expect_refused(
		mlx5dv_open_device(device, &(struct mlx5dv_context_attr){ .flags = 1U << 31 }),
		EINVAL);
	expect_refused(mlx5dv_open_device(device,
					  &(struct mlx5dv_context_attr){ .comp_mask = 1ULL << 63 }),
		       EINVAL);
}

static struct ibv_cq_ex *create_mlx5_cq(struct ibv_context *context, uint64_t mask,
					uint16_t entry_bytes)
{
	return mlx5dv_create_cq(
		context, &(struct ibv_cq_init_attr_ex){ .cqe = 100 },
		&(struct mlx5dv_cq_init_attr){ .comp_mask = mask, .cqe_size = entry_bytes });
}

static struct ibv_cq_ex *create_sized_cq(struct ibv_context *context, uint16_t entry_bytes)
{
	return create_mlx5_cq(context, MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, entry_bytes);
}

TEST(entries_have_64_or_128_bytes)
{
	struct ibv_context *context = new_context();

	own(OBJECT_CQ, mlx5dv_create_cq(context, &(struct ibv_cq_init_attr_ex){ .cqe = 1 }, NULL));
	own(OBJECT_CQ, create_mlx5_cq(context, 0, 100));
	expect_refused(create_sized_cq(context, 0), EINVAL);
	expect_refused(create_sized_cq(context, 96), EINVAL);
	expect_refused(create_sized_cq(context, 256), EINVAL);
	expect_refused(create_mlx5_cq(context, 1ULL << 40, 64), EINVAL);
}

TEST(the_variable_sets_the_size_unless_the_call_does)
{
	struct ibv_context *context = new_context();

	set_variable("MLX5_CQE_SIZE", "64");
	own(OBJECT_CQ, create_mlx5_cq(context, 0, 0));
	set_variable("MLX5_CQE_SIZE", "128");
	own(OBJECT_CQ, create_mlx5_cq(context, 0, 0));
	set_variable("MLX5_CQE_SIZE", "100");
	expect_refused(create_mlx5_cq(context, 0, 0), EINVAL);
	own(OBJECT_CQ, create_sized_cq(context, 64));
}

static struct ibv_qp *create_flagged_qp(struct ibv_context *context,
					struct ibv_qp_init_attr_ex *init, uint32_t flags)
{
	return mlx5dv_create_qp(context, init,
				&(struct mlx5dv_qp_init_attr){
					.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
					.create_flags = flags });
}

static const struct {
	const char *name;
	const char *variable;
	uint32_t flags;
	bool scatters;
} switches[] = {
	{ "by default", NULL, 0, true },
	{ "variable 1", "1", 0, true },
	{ "variable 0", "0", 0, false },
	{ "disabled", NULL, MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE, false },
	{ "disabled with variable 1", "1", MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE, false },
	{ "allowed with variable 0", "0", MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE, true },
};

/* No payload at all may count or not. */
static void expect_scattering(struct pair pair, bool scatters)
{
	static const uint32_t sizes[] = { 1, 32, 33, 64, 65 };

	expect_transfer(pair, IBV_WR_SEND, 0);

	uint64_t count = figures_of(pair.b->qp).scattered_receives;

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		expect_transfer(pair, IBV_WR_SEND, sizes[i]);
		expect_transfer(pair, IBV_WR_RDMA_WRITE_WITH_IMM, sizes[i]);
		expect_transfer(pair, IBV_WR_RDMA_READ, sizes[i]);
		count += scatters;
		assert_int_equal(figures_of(pair.b->qp).scattered_receives, count);
	}
	expect_transfer(pair, IBV_WR_SEND, 4097);
	assert_int_equal(figures_of(pair.b->qp).scattered_receives, scatters ? count : 0);
	assert_int_equal(figures_of(pair.a->qp).scattered_receives, 0);
}

TEST_EACH(small_payloads_come_in_the_completion, switches)
{
	struct endpoint *lenders[] = { endpoint_create((struct options){ 0 }),
				       endpoint_create((struct options){ .with_srq = true }) };

	if (row->variable)
		set_variable("MLX5_SCATTER_TO_CQE", row->variable);
	for (size_t i = 0; i < 2 * COUNT_OF(lenders); i++) {
		struct endpoint *lender = lenders[i / 2];
		struct options options = { .sibling = lender,
					   .create_qp = create_flagged_qp,
					   .vendor_flags = row->flags };

		lender->recv_cq = ibv_cq_ex_to_cq(
			own(OBJECT_CQ, create_sized_cq(lender->context, i % 2 ? 128 : 64)));
		expect_scattering(pair_open(options), row->scatters);
	}
}

TEST(flags_that_clash_or_mean_nothing_are_invalid_and_offloads_are_unsupported)
{
	struct endpoint *lender = endpoint_create((struct options){ 0 });
	struct ibv_qp_init_attr_ex init = { .send_cq = lender->send_cq,
					    .recv_cq = lender->recv_cq,
					    .qp_type = IBV_QPT_RC,
					    .comp_mask = IBV_QP_INIT_ATTR_PD,
					    .pd = lender->pd };

	own(OBJECT_QP, create_flagged_qp(lender->context, &init, 0));
	expect_refused(create_flagged_qp(lender->context, &init,
					 MLX5DV_QP_CREATE_PACKET_BASED_CREDIT_MODE),
		       EOPNOTSUPP);
	expect_refused(create_flagged_qp(lender->context, &init, 1 << 8), EINVAL);
	expect_refused(create_flagged_qp(lender->context, &init,
					 MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE |
						 MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE),
		       EINVAL);
}

TEST(the_core_clock_stamps_completions_and_converts_to_the_time_of_day)
{
	const uint64_t slack_ns = NS_PER_S; /* Two clocks cannot be read at one moment. */
	struct endpoint *endpoint =
		endpoint_open((struct options){ .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP });
	struct ibv_context *context = endpoint->context;
	uint64_t day_before_ns = clock_ns(CLOCK_REALTIME);
	uint64_t before = query_clock(context);
	struct mlx5dv_clock_info info;

	write_unpolled(endpoint);
	struct ibv_cq_ex *cq = await_batch(endpoint->send_cq);
	uint64_t stamp = ibv_wc_read_completion_ts(cq);

	ibv_end_poll(cq);
	assert_in_range(stamp, before, query_clock(context));
	assert_int_equal(query_device(context).hca_core_clock, 1000000);
	assert_int_equal(mlx5dv_get_clock_info(context, &info), 0);
	assert_int_equal(info.mask, query_device(context).completion_timestamp_mask);
	assert_in_range(mlx5dv_ts_to_ns(&info, stamp), day_before_ns - slack_ns,
			clock_ns(CLOCK_REALTIME) + slack_ns);
	assert_int_equal(mlx5dv_ts_to_ns(&info, stamp + 3600 * NS_PER_S) -
				 mlx5dv_ts_to_ns(&info, stamp),
			 3600 * NS_PER_S);
	assert_int_equal(
		ibv_query_rt_values_ex(context, &(struct ibv_values_ex){ .comp_mask = 1 << 7 }),
		EINVAL);
}

TEST(reserved_numbers_belong_to_no_qp_and_to_one_context)
{
	struct ibv_context *context = new_context();
	struct ibv_pd *pd = new_pd(context);
	struct ibv_qp_init_attr init = minimal_qp(new_cq(context, 1), IBV_QPT_RC);
	uint8_t *is_taken = new_pages(1 << 24);
	uint32_t numbers[RESERVED_QPNS];
	struct ibv_qp *qp = NULL;

	for (size_t i = 0; i < RESERVED_QPNS; i++) {
		assert_int_equal(mlx5dv_reserved_qpn_alloc(context, &numbers[i]), 0);
		assert_in_range(numbers[i], 2, 0xfffffe);
		assert_int_equal(is_taken[numbers[i]]++, 0);
		if (i % 50 == 0) {
			qp = own(OBJECT_QP, ibv_create_qp(pd, &init));
			assert_int_equal(is_taken[qp->qp_num]++, 0);
		}
	}
	assert_int_equal(mlx5dv_reserved_qpn_dealloc(context, qp->qp_num), EINVAL);
	assert_int_equal(mlx5dv_reserved_qpn_dealloc(context, 0), EINVAL);
	assert_int_equal(mlx5dv_reserved_qpn_dealloc(context, UINT32_MAX), EINVAL);
	assert_int_equal(mlx5dv_reserved_qpn_dealloc(new_context(), numbers[0]), EINVAL);
	/* The last is left for the closing of the context. */
	for (size_t i = 0; i + 1 < RESERVED_QPNS; i++)
		assert_int_equal(mlx5dv_reserved_qpn_dealloc(context, numbers[i]), 0);
	assert_int_equal(mlx5dv_reserved_qpn_dealloc(context, numbers[0]), EINVAL);
}

TEST(a_request_to_a_reserved_number_gets_no_answer)
{
	struct endpoint *endpoint = endpoint_create((struct options){ 0 });

	assert_int_equal(mlx5dv_reserved_qpn_alloc(endpoint->context, &endpoint->attr.dest_qp_num),
			 0);
	endpoint->attr.timeout = 1;
	endpoint->attr.retry_cnt = 0;
	endpoint_bring_up(endpoint, IBV_QPS_RTS);
	expect_outcome(endpoint, new_send(endpoint, IBV_WR_SEND, 0, 0), IBV_WC_RETRY_EXC_ERR);
}
