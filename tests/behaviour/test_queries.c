/* The queries of mlx5 and of uroce, whose structures can grow: what each writes, and how far. */
#include <infiniband/mlx5dv.h>

#include "dc_fixture.h"
#include "dca_fixture.h"

#define UNTOUCHED 0xa5
#define DC_DEPTHS_BIT (1ULL << 14) /* For members that the oldest header lacks. */

#define MEMBER(name, bit)                                                                          \
	{                                                                                          \
#name, MLX5DV_CONTEXT_MASK_##bit, offsetof(struct mlx5dv_context, name),           \
			sizeof(((struct mlx5dv_context *)0)->name)                                 \
	}

static const struct {
	const char *name;
	uint64_t bit;
	size_t offset, bytes;
} optional_members[] = {
	MEMBER(cqe_comp_caps, CQE_COMPRESION),
	MEMBER(sw_parsing_caps, SWP),
	MEMBER(striding_rq_caps, STRIDING_RQ),
	MEMBER(tunnel_offloads_caps, TUNNEL_OFFLOADS),
	MEMBER(max_dynamic_bfregs, DYN_BFREGS),
	MEMBER(max_clock_info_update_nsec, CLOCK_INFO_UPDATE),
	MEMBER(flow_action_flags, FLOW_ACTION_FLAGS),
	MEMBER(dc_odp_caps, DC_ODP_CAPS),
	MEMBER(hca_core_clock, HCA_CORE_CLOCK),
	MEMBER(num_lag_ports, NUM_LAG_PORTS),
	MEMBER(sig_caps, SIGNATURE_OFFLOAD),
	MEMBER(dci_streams_caps, DCI_STREAMS),
	MEMBER(max_wr_memcpy_length, WR_MEMCPY_LENGTH),
	MEMBER(crypto_caps, CRYPTO_OFFLOAD),
};

static bool is_untouched(const void *memory, size_t from, size_t to)
{
	for (size_t i = from; i < to; i++)
		if (((const uint8_t *)memory)[i] != UNTOUCHED)
			return false;
	return true;
}

static struct mlx5dv_context query_mlx5(struct ibv_context *context, uint64_t mask)
{
	struct mlx5dv_context attr;

	memset(&attr, UNTOUCHED, sizeof(attr));
	attr.comp_mask = mask;
	assert_int_equal(mlx5dv_query_device(context, &attr), 0);
	return attr;
}

TEST(the_query_writes_only_what_was_asked_for_and_says_what_it_wrote)
{
	struct ibv_context *context = new_context();

	for (size_t i = 0; i < COUNT_OF(optional_members); i++) {
		__typeof__(&optional_members[0]) member = &optional_members[i];
		struct mlx5dv_context attr = query_mlx5(context, member->bit);
		size_t end = member->offset + member->bytes;

		require(!(attr.comp_mask & ~member->bit) &&
				is_untouched(&attr, optional_members[0].offset, member->offset) &&
				is_untouched(&attr, end, sizeof(attr)),
			"asking for %s gives more", member->name);
		require(is_untouched(&attr, member->offset, end) == !attr.comp_mask,
			"the mask is wrong about %s", member->name);
	}
}

TEST(the_query_clears_what_the_device_does_not_have)
{
	const uint64_t expected =
		MLX5DV_CONTEXT_MASK_SIGNATURE_OFFLOAD | MLX5DV_CONTEXT_MASK_DCI_STREAMS;
	struct mlx5dv_context attr = query_mlx5(new_context(), UINT64_MAX);

	assert_int_equal(attr.version, 0);
	assert_true(attr.flags & MLX5DV_CONTEXT_FLAGS_CQE_V1);
	assert_int_equal(attr.comp_mask & expected, expected);
	assert_in_range(attr.comp_mask, 0, 2 * MLX5DV_CONTEXT_MASK_CRYPTO_OFFLOAD - 1);
	assert_false(attr.comp_mask & MLX5DV_CONTEXT_MASK_HCA_CORE_CLOCK);
}

TEST(the_query_gives_zeros_for_the_offloads_that_any_card_reports)
{
	struct mlx5dv_context attr = query_mlx5(new_context(), UINT64_MAX);

	assert_int_equal(attr.cqe_comp_caps.max_num, 0);
	assert_int_equal(attr.sw_parsing_caps.supported_qpts, 0);
	assert_int_equal(attr.striding_rq_caps.supported_qpts, 0);
	assert_int_equal(attr.tunnel_offloads_caps, 0);
	assert_int_equal(attr.max_dynamic_bfregs, 0);
	assert_int_equal(attr.flow_action_flags, 0);
	assert_int_equal(attr.max_wr_memcpy_length, 0);
	assert_int_equal(attr.crypto_caps.flags, 0);
}

/* The places are written out, as a newer header would have compiled them. */
TEST(the_query_gives_the_read_depths_of_dc)
{
	uint64_t words[25] = { [2] = DC_DEPTHS_BIT };
	const uint64_t expected[25] = {
		[1] = MLX5DV_CONTEXT_FLAGS_CQE_V1, [2] = DC_DEPTHS_BIT, [19] = 128, [20] = 16
	};

	assert_int_equal(mlx5dv_query_device(new_context(), (void *)words), 0);
	assert_memory_equal(words, expected, sizeof(words));
}

static void *make_pool(void)
{
	struct endpoint *endpoint = borrower(dca_context(1, MIB, 0));

	write_unpolled(endpoint);
	return endpoint->context;
}

static void *make_qp(void)
{
	return stable_borrower(make_pool())->qp;
}

static void *make_dct(void)
{
	return new_target()->qp;
}

static int ask_pool(void *object, void *attr, size_t bytes)
{
	return uroce_query_dca_pool(object, attr, bytes);
}

static int ask_qp(void *object, void *attr, size_t bytes)
{
	return uroce_query_qp(object, attr, bytes);
}

static int ask_dct(void *object, void *attr, size_t bytes)
{
	return uroce_query_dct(object, attr, bytes);
}

/* test_mkey_pages.c does the same for the structures of keys. */
static const struct {
	const char *name;
	uint32_t bytes;
	void *(*make)(void);
	int (*ask)(void *object, void *attr, size_t bytes);
} outputs[] = {
	{ "uroce_dca_pool_attr", sizeof(struct uroce_dca_pool_attr), make_pool, ask_pool },
	{ "uroce_qp_attr", sizeof(struct uroce_qp_attr), make_qp, ask_qp },
	{ "uroce_dct_attr", sizeof(struct uroce_dct_attr), make_dct, ask_dct },
};

TEST_EACH(an_output_is_written_as_far_as_both_sides_know_it, outputs)
{
	void *object = row->make();
	uint64_t whole[32] = { 0 };
	uint64_t seen[32];

	assert_int_equal(row->ask(object, whole, row->bytes), 0);
	assert_int_equal(row->ask(object, NULL, row->bytes), EINVAL);
	assert_int_equal(row->ask(NULL, seen, row->bytes), EINVAL);
	for (uint32_t bytes = 0; bytes <= sizeof(seen); bytes++) {
		uint32_t length = bytes < row->bytes ? bytes : row->bytes;
		bool fits = bytes >= sizeof(length);

		memset(seen, UNTOUCHED, sizeof(seen));
		memcpy(whole, &length, sizeof(length));
		assert_int_equal(row->ask(object, seen, bytes), fits ? 0 : EINVAL);
		if (fits)
			assert_memory_equal(seen, whole, length);
		assert_true(is_untouched(seen, fits ? length : 0, sizeof(seen)));
	}
}
