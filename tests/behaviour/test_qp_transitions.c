/* Every move between QP states, with every attribute that it needs, allows or refuses. */
#include "harness.h"

#define CURRENT IBV_QP_CUR_STATE
#define ACCESS IBV_QP_ACCESS_FLAGS
#define PKEY IBV_QP_PKEY_INDEX
#define MIGRATION (IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)
#define RETRIES (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY)
#define READ_DEPTHS (IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC)

#define RUNNING_UD (CURRENT | IBV_QP_QKEY)
#define RUNNING_UC (CURRENT | ACCESS | MIGRATION)
#define RUNNING_RC (RUNNING_UC | IBV_QP_MIN_RNR_TIMER)
#define READY (IBV_QP_ALT_PATH | ACCESS | PKEY)
#define DRAINED_UC (IBV_QP_AV | ACCESS | MIGRATION | PKEY)
#define DRAINED_RC (DRAINED_UC | IBV_QP_PORT | RETRIES | READ_DEPTHS | IBV_QP_MIN_RNR_TIMER)
#define NOTIFY IBV_QP_EN_SQD_ASYNC_NOTIFY

/* The optional attributes of each move, but for those to RESET and ERR, which have none. */
static const struct move {
	enum ibv_qp_state from;
	enum ibv_qp_state to;
	int ud;
	int uc;
	int rc;
} moves[] = {
	{ IBV_QPS_RESET, IBV_QPS_INIT, 0, 0, 0 },
	{ IBV_QPS_INIT, IBV_QPS_INIT, PKEY | IBV_QP_PORT | IBV_QP_QKEY, PKEY | IBV_QP_PORT | ACCESS,
	  PKEY | IBV_QP_PORT | ACCESS },
	{ IBV_QPS_INIT, IBV_QPS_RTR, PKEY | IBV_QP_QKEY, READY, READY },
	{ IBV_QPS_RTR, IBV_QPS_RTS, RUNNING_UD, RUNNING_UC, RUNNING_RC },
	{ IBV_QPS_RTS, IBV_QPS_RTS, RUNNING_UD, RUNNING_UC, RUNNING_RC },
	{ IBV_QPS_RTS, IBV_QPS_SQD, NOTIFY, NOTIFY, NOTIFY },
	{ IBV_QPS_SQD, IBV_QPS_SQD, PKEY | IBV_QP_QKEY, DRAINED_UC, DRAINED_RC },
	{ IBV_QPS_SQD, IBV_QPS_RTS, RUNNING_UD, RUNNING_UC, RUNNING_RC },
	{ IBV_QPS_SQE, IBV_QPS_RTS, RUNNING_UD, CURRENT | ACCESS, 0 },
};

struct rule {
	bool allowed;
	int required;
	int optional;
};

static struct rule rule_for(enum ibv_qp_type type, enum ibv_qp_state from, enum ibv_qp_state to)
{
	struct rule rule = {
		.allowed = to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET),
	};

	for (const struct move *move = moves; move < moves + COUNT_OF(moves); move++) {
		if (move->from != from || move->to != to)
			continue;

		int connected = type == IBV_QPT_RC ? move->rc : move->uc;

		rule.allowed = true;
		rule.required = to == from + 1 ? required_mask(type, to) : 0;
		rule.optional = type == IBV_QPT_UD ? move->ud : connected;
	}
	return rule;
}

static void put_in_state(struct endpoint *endpoint, enum ibv_qp_state state)
{
	uint64_t deadline_ns = deadline_after_ms(PATIENCE_MS);

	if (query_qp(endpoint->qp).qp_state == state)
		return;
	endpoint_move(endpoint, IBV_QPS_RESET);
	endpoint_bring_up(endpoint, state < IBV_QPS_RTS ? state : IBV_QPS_RTS);
	if (state == IBV_QPS_SQE)
		provoke_local_error(endpoint);
	else if (state > IBV_QPS_RTS)
		endpoint_move(endpoint, state);
	expect_state(endpoint, state);
	while (query_qp(endpoint->qp).sq_draining)
		require(keep_waiting(deadline_ns), "an idle QP does not drain");
}

static void expect_move(struct endpoint *endpoint, enum ibv_qp_state from, enum ibv_qp_state to,
			int mask, bool allowed)
{
	put_in_state(endpoint, from);
	endpoint->attr.cur_qp_state = from;

	int error = endpoint_modify(endpoint, to, mask);

	require(error == (allowed ? 0 : EINVAL), "from %d to %d with mask %#x gave %d", from, to,
		mask, error);
	if (allowed)
		assert_int_equal(endpoint->qp->state, to);
	require(query_qp(endpoint->qp).qp_state == (allowed ? to : from),
		"from %d to %d with mask %#x left another state", from, to, mask);
}

static void expect_rule_holds(struct endpoint *endpoint, enum ibv_qp_state from,
			      enum ibv_qp_state to)
{
	struct rule rule = rule_for(endpoint->qp->qp_type, from, to);

	if (!rule.allowed) {
		expect_move(endpoint, from, to, 0, false);
		expect_move(endpoint, from, to, required_mask(endpoint->qp->qp_type, to), false);
		return;
	}
	expect_move(endpoint, from, to, rule.required, true);
	expect_move(endpoint, from, to, rule.required | rule.optional, true);

	/* Flipping a bit leaves out a required attribute, or adds an optional or an extra one. */
	for (int bit = IBV_QP_CUR_STATE; bit <= IBV_QP_DEST_QPN; bit <<= 1)
		expect_move(endpoint, from, to, rule.required ^ bit, rule.optional & bit);
}

static const struct {
	const char *name;
	enum ibv_qp_state state;
} states[] = {
	{ "RESET", IBV_QPS_RESET }, { "INIT", IBV_QPS_INIT }, { "RTR", IBV_QPS_RTR },
	{ "RTS", IBV_QPS_RTS },	    { "SQD", IBV_QPS_SQD },   { "SQE", IBV_QPS_SQE },
	{ "ERR", IBV_QPS_ERR },
};

TEST_EACH(only_the_listed_moves_and_attributes_lead_out_of_a_state, states)
{
	for (size_t i = 0; i < COUNT_OF(transports); i++) {
		if (transports[i].type == IBV_QPT_RC && row->state == IBV_QPS_SQE)
			continue;

		struct endpoint *endpoint =
			endpoint_create((struct options){ .type = transports[i].type });

		for (enum ibv_qp_state to = IBV_QPS_RESET; to <= IBV_QPS_UNKNOWN; to++)
			expect_rule_holds(endpoint, row->state, to);
	}
}

TEST(a_mask_without_the_state_modifies_the_qp_where_it_is)
{
	struct endpoint *endpoint = endpoint_open((struct options){ 0 });
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR, .min_rnr_timer = 3 };

	assert_int_equal(ibv_modify_qp(endpoint->qp, &attr, IBV_QP_MIN_RNR_TIMER), 0);
	assert_int_equal(query_qp(endpoint->qp).min_rnr_timer, 3);
	expect_state(endpoint, IBV_QPS_RTS);
}

TEST(a_refused_modification_sets_none_of_its_attributes)
{
	struct endpoint *endpoint = endpoint_open((struct options){ 0 });
	uint8_t before = endpoint->attr.min_rnr_timer++;

	assert_int_equal(endpoint_modify(endpoint, IBV_QPS_RTS, IBV_QP_MIN_RNR_TIMER | IBV_QP_QKEY),
			 EINVAL);
	assert_int_equal(query_qp(endpoint->qp).min_rnr_timer, before);
}

#define FIELD(member)                                                                              \
	offsetof(struct ibv_qp_attr, member), sizeof(((struct ibv_qp_attr *)NULL)->member)

static const struct bad_value {
	const char *name;
	size_t offset;
	size_t bytes;
	enum ibv_qp_state to;
	uint8_t value;
} bad_values[] = {
	{ "port 0", FIELD(port_num), IBV_QPS_INIT, 0 },
	{ "port 2", FIELD(port_num), IBV_QPS_INIT, PORT + 1 },
	{ "P_Key index", FIELD(pkey_index), IBV_QPS_INIT, UINT8_MAX },
	{ "MTU too small", FIELD(path_mtu), IBV_QPS_RTR, IBV_MTU_256 - 1 },
	{ "MTU too large", FIELD(path_mtu), IBV_QPS_RTR, IBV_MTU_4096 + 1 },
	{ "source GID index", FIELD(ah_attr.grh.sgid_index), IBV_QPS_RTR, UINT8_MAX },
	{ "RNR timer", FIELD(min_rnr_timer), IBV_QPS_RTR, 32 },
	{ "timeout", FIELD(timeout), IBV_QPS_RTS, 32 },
	{ "retry count", FIELD(retry_cnt), IBV_QPS_RTS, 8 },
	{ "RNR retry count", FIELD(rnr_retry), IBV_QPS_RTS, 8 },
};

static void spoil(struct ibv_qp_attr *attr, const struct bad_value *bad)
{
	void *field = (uint8_t *)attr + bad->offset;

	if (bad->bytes == sizeof(uint32_t))
		*(uint32_t *)field = bad->value;
	else if (bad->bytes == sizeof(uint16_t))
		*(uint16_t *)field = bad->value;
	else
		*(uint8_t *)field = bad->value;
}

TEST_EACH(a_value_out_of_range_is_refused_and_the_move_can_be_made_again, bad_values)
{
	struct pair pair = pair_create((struct options){ 0 });
	struct ibv_qp_attr good = pair.a->attr;

	spoil(&pair.a->attr, row);
	expect_move(pair.a, row->to - 1, row->to, required_mask(IBV_QPT_RC, row->to), false);
	pair.a->attr = good;
	expect_traffic(pair_connect(pair));
}
