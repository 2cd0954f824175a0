/*
 * Random traffic in both directions over a faulty network, checked against a plain model: each
 * message arrives once, in order and intact; each atomic happens once; each request completes or
 * flushes. TEST_SEED=N replays one seed, and TEST_SEEDS=N runs that many.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "../seeds.h"
#include "base/wide_crc.h"
#include "transport/sender.h"
#include "world.h"

#define DEFAULT_SEEDS 3000
#define PAIRS_MAX 3
#define REQUESTS_MAX 24
#define LARGE_BYTES 150000
#define SPENT 0xee /* Fills memory whose request has completed. Nothing may write it again. */
#define PATIENCE_NS (3600 * NS_PER_S)

/* Each request has memory of its own on both hosts, but atomics share their end's counter. */
struct plan {
	enum ibv_wr_opcode opcode;
	uint32_t bytes;
	uint32_t local;
	uint32_t remote;
	uint32_t pattern; /* Where its content starts in `noise`. */
	uint64_t counter_before;
	bool is_signalled;
	bool has_succeeded;
	bool is_spent;
};

struct end {
	struct host *host;
	struct end *peer;
	struct qp qp;
	struct cq cq;
	uint32_t counter; /* In the peer's memory. */
	uint64_t counter_total;
	struct plan plans[REQUESTS_MAX];
	uint32_t count;
	uint32_t posted;
	uint32_t completed;
	bool has_failed;
	/* These two go through the peer's plans. */
	uint32_t offered;
	uint32_t received;
};

static struct end ends[2 * PAIRS_MAX];
static unsigned int end_count;
static uint32_t memory_used[2];
static uint8_t noise[2 * LARGE_BYTES];
static uint8_t spent[LARGE_BYTES];
static bool is_cut_for_good;
static bool has_long_reads; /* Most requests are READs, of up to three parts. */
static uint64_t failed_requests;
static uint64_t overlapping_parts;

static const struct opcode_info *op_of(const struct plan *plan)
{
	return opcode_find(plan->opcode, IBV_QPT_RC);
}

static bool is_reliable(const struct end *end)
{
	return end->qp.ibv.qp_type == IBV_QPT_RC;
}

static uint32_t reserve(struct host *host, uint32_t bytes)
{
	uint32_t *used = &memory_used[host - world.hosts];
	uint32_t offset = *used;

	*used += align_up(bytes, ATOMIC_BYTES);
	check(*used <= HOST_MEMORY_BYTES);
	memset(host->memory + offset, 0, bytes);
	return offset;
}

static uint32_t pick_length(uint32_t mtu_bytes)
{
	if (!world_pick(80))
		return world_pick(LARGE_BYTES);
	return world_pick(3) ? world_pick(5 * mtu_bytes) >> world_pick(6)
			     : world_pick(4) * mtu_bytes;
}

static void make_plan(struct end *end, struct plan *plan)
{
	/* UC keeps to the first, for which the receive tells what arrived. */
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND_WITH_IMM,
		IBV_WR_SEND,
		IBV_WR_RDMA_WRITE,
		IBV_WR_RDMA_WRITE_WITH_IMM,
		IBV_WR_RDMA_READ,
		IBV_WR_RDMA_READ,
		IBV_WR_ATOMIC_FETCH_AND_ADD,
		IBV_WR_ATOMIC_CMP_AND_SWP,
		IBV_WR_ATOMIC_WRITE,
	};

	plan->opcode = opcodes[is_reliable(end) ? world_pick(ARRAY_SIZE(opcodes)) : 0];
	plan->bytes = op_of(plan)->is_atomic ? ATOMIC_BYTES : pick_length(qp_mtu_bytes(&end->qp));
	if (!is_reliable(end)) {
		plan->bytes %= 4 * PAYLOAD_MAX_BYTES;
	} else if (has_long_reads && world_pick(4)) {
		plan->opcode = IBV_WR_RDMA_READ;
		plan->bytes =
			world_pick(3 * READ_PART_PACKETS * qp_mtu_bytes(&end->qp)) >> world_pick(3);
	}
	plan->pattern = world_pick(LARGE_BYTES);
	plan->is_signalled = world_pick(3) || plan == &end->plans[end->count - 1];
	plan->local = reserve(end->host, plan->bytes);
	if (op_of(plan)->remote_access == IBV_ACCESS_REMOTE_ATOMIC) {
		plan->remote = end->counter;
		plan->counter_before = end->counter_total;
		end->counter_total += plan->pattern;
		return;
	}
	plan->remote =
		reserve(end->peer->host, is_reliable(end) ? plan->bytes : 4 * PAYLOAD_MAX_BYTES);
	memcpy(op_of(plan)->fetches ? end->peer->host->memory + plan->remote
				    : end->host->memory + plan->local,
	       noise + plan->pattern, plan->bytes);
}

static void post_request(struct end *end)
{
	const struct plan *plan = &end->plans[end->posted];
	uint32_t split = world_pick(plan->bytes + 1);
	struct ibv_sge sges[] = {
		{ plan->local, split, end->host->mr.ibv.lkey },
		{ plan->local + split, plan->bytes - split, end->host->mr.ibv.lkey },
	};
	unsigned int flags =
		(plan->is_signalled ? IBV_SEND_SIGNALED : 0) | (world_pick(8) ? 0 : IBV_SEND_FENCE);
	bool is_add = plan->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
	struct wqe *wqe;

	check(sq_begin(&end->qp.sq, op_of(plan), end->posted, flags, &wqe) == 0);
	check(sq_set_sges(&end->qp.sq, wqe, sges, ARRAY_SIZE(sges)) == 0);
	wqe->immediate = end->posted++;
	wqe->key = end->peer->host->mr.ibv.rkey;
	wqe->address = plan->remote;
	wqe->compare_add = is_add ? plan->pattern : plan->counter_before;
	wqe->swap = plan->counter_before + plan->pattern;
	end->qp.sq.staged++;
	if (world_pick(2) || end->posted == end->count)
		check(requester_post(&end->qp) == 0);
}

static uint32_t next_needing_receive(const struct end *sender, uint32_t index)
{
	while (index < sender->count && !op_of(&sender->plans[index])->takes_receive)
		index++;
	return index;
}

static void offer_receive(struct end *end)
{
	uint32_t index = next_needing_receive(end->peer, end->offered);

	if (index == end->peer->count)
		return;

	const struct plan *plan = &end->peer->plans[index];
	struct ibv_sge sge = { plan->remote, is_reliable(end) ? plan->bytes : 4 * PAYLOAD_MAX_BYTES,
			       end->host->mr.ibv.lkey };
	struct ibv_recv_wr wr = { .wr_id = index, .sg_list = &sge, .num_sge = 1 };

	check(qp_post_recv(&end->qp, &wr, &(struct ibv_recv_wr *){ NULL }) == 0);
	end->offered = index + 1;
}

static bool holds(const struct host *host, uint32_t offset, const struct plan *plan)
{
	return memcmp(host->memory + offset, noise + plan->pattern, plan->bytes) == 0;
}

static void spend(struct host *host, uint32_t offset, struct plan *plan)
{
	memset(host->memory + offset, SPENT, plan->bytes);
	plan->is_spent = true;
}

static void on_receive(struct end *end, const struct ibv_wc *wc)
{
	/* UC may lose whole messages, and its next one then takes the receive. */
	uint32_t index =
		is_reliable(end) ? next_needing_receive(end->peer, end->received) : wc->imm_data;
	struct plan *plan = &end->peer->plans[index];

	check(index < end->peer->posted && wc->byte_len == plan->bytes);
	check(is_reliable(end) ? wc->wr_id == index : index >= end->received);
	check(op_of(plan)->has_immediate == !!(wc->wc_flags & IBV_WC_WITH_IMM));
	check(!op_of(plan)->has_immediate || wc->imm_data == index);
	check(plan->is_spent || holds(end->host, end->peer->plans[wc->wr_id].remote, plan));
	if (is_reliable(end) && !op_of(plan)->remote_access)
		spend(end->host, plan->remote, plan);
	end->received = index + 1;
}

static void on_success(struct end *end, struct plan *plan)
{
	const struct opcode_info *op = op_of(plan);
	struct host *target = op->fetches ? end->host : end->peer->host;
	uint32_t offset = op->fetches ? plan->local : plan->remote;

	plan->has_succeeded = is_reliable(end);
	/* A SEND need not be in its buffer until its receive is polled. */
	if (!op->remote_access)
		return;
	if (op->remote_access == IBV_ACCESS_REMOTE_ATOMIC)
		check(memcmp(target->memory + offset, &plan->counter_before, ATOMIC_BYTES) == 0);
	else
		check(holds(target, offset, plan));
	spend(target, offset, plan);
}

static void on_completion(struct end *end, const struct ibv_wc *wc)
{
	check(wc->wr_id >= end->completed && wc->wr_id < end->posted);
	check(!end->has_failed || wc->wr_id == end->completed);
	for (; end->completed < wc->wr_id; end->completed++) {
		check(!end->plans[end->completed].is_signalled);
		on_success(end, &end->plans[end->completed]);
	}
	if (wc->status) {
		check(is_cut_for_good);
		check(wc->status == (end->has_failed ? IBV_WC_WR_FLUSH_ERR : IBV_WC_RETRY_EXC_ERR));
		end->has_failed = true;
		failed_requests++;
	} else {
		check(!end->has_failed && end->plans[wc->wr_id].is_signalled);
		on_success(end, &end->plans[wc->wr_id]);
	}
	end->completed++;
}

static void poll_end(struct end *end)
{
	struct ibv_wc wc;
	uint64_t timestamp_ns;

	while (cq_poll(&end->cq, 1, &wc, &timestamp_ns)) {
		if (!(wc.opcode & IBV_WC_RECV))
			on_completion(end, &wc);
		else if (wc.status)
			check(wc.status == IBV_WC_WR_FLUSH_ERR && end->has_failed);
		else
			on_receive(end, &wc);
	}
}

/* A card would have no more outstanding, so the responder may have no room for more. */
static void check_fetches(const struct end *end)
{
	const struct sq *sq = &end->qp.sq;
	const struct sender *sender = &end->qp.connection->sender;
	uint32_t posted = 0;

	for (uint32_t position = sq->next; position != sq->posted; position++)
		posted += sq_wqe(sq, position)->op->fetches || sq_wqe(sq, position)->op->is_atomic;
	check(end->qp.attr.qp_state == IBV_QPS_ERR || sender->fetch_count <= posted);
	overlapping_parts += sender->early_parts > 1;
}

static void end_create(struct end *end, struct host *host, struct end *peer, enum ibv_qp_type type)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = &end->cq.ibv,
		.recv_cq = &end->cq.ibv,
		.cap = { REQUESTS_MAX, REQUESTS_MAX, 2, 1, 0 },
		.qp_type = type,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = &host->pd.ibv,
	};

	*end = (struct end){ .host = host, .peer = peer, .count = world_pick(REQUESTS_MAX + 1) };
	check(cq_init(&end->cq, host->pd.ibv.context,
		      &(struct ibv_cq_init_attr_ex){ .cqe = 2 * REQUESTS_MAX }) == 0);
	check(qp_init(&end->qp, &init, &(struct qp_extras){ 0 }) == 0);
}

static void end_connect(struct end *end, enum ibv_mtu mtu, uint32_t own_psn, uint32_t peer_psn)
{
	world_connect(&end->qp, &end->peer->qp, mtu, own_psn, peer_psn);
	end->counter = reserve(end->peer->host, ATOMIC_BYTES);
	for (uint32_t i = 0; i < end->count; i++)
		make_plan(end, &end->plans[i]);
}

static unsigned int pick_chance(unsigned int max)
{
	return world_pick(3) ? world_pick(max) >> world_pick(4) : 0;
}

static void set_up(uint64_t seed)
{
	/* Over IPv4 the ICRC has 16 bits, which would let one damaged packet in 65536 through. */
	bool is_ipv6 = seed % 2;
	struct faults *faults = &world.faults;

	world_restart(seed, is_ipv6);
	faults->loss = pick_chance(200);
	faults->duplication = pick_chance(200);
	faults->reordering = pick_chance(200);
	faults->corruption = is_ipv6 ? pick_chance(100) : 0;
	faults->delay_ns = NS_PER_US << world_pick(14);
	faults->partition_start_ns = world_pick(NS_PER_US << world_pick(16));
	is_cut_for_good = !world_pick(10);
	if (is_cut_for_good || !world_pick(4))
		faults->partition_end_ns = is_cut_for_good ? NEVER_NS : world_pick(2 * NS_PER_S);

	has_long_reads = !world_pick(32);
	memset(memory_used, 0, sizeof(memory_used));
	end_count = 2 * (1 + world_pick(PAIRS_MAX));
	for (struct end *end = ends; end < ends + end_count; end += 2) {
		/* UC would deliver a late copy of a message again, as it does on any network. */
		bool may_be_unreliable = !faults->duplication && !faults->reordering;
		enum ibv_qp_type type =
			may_be_unreliable && world_pick(2) ? IBV_QPT_UC : IBV_QPT_RC;
		enum ibv_mtu mtu = IBV_MTU_256 + (has_long_reads ? 0 : world_pick(5));
		uint32_t first_psn = world_pick_psn();
		uint32_t second_psn = world_pick_psn();

		end_create(end, &world.hosts[0], end + 1, type);
		end_create(end + 1, &world.hosts[1], end, type);
		end_connect(end, mtu, first_psn, second_psn);
		end_connect(end + 1, mtu, second_psn, first_psn);
	}
}

static bool all_have_completed(void)
{
	for (const struct end *end = ends; end < ends + end_count; end++) {
		if (end->completed != end->count)
			return false;
	}
	return true;
}

/* Late copies of packets have had time to do harm. */
static void check_outcome(const struct end *end)
{
	const uint8_t *counter = end->peer->host->memory + end->counter;

	for (const struct plan *plan = end->plans; plan < end->plans + end->count; plan++) {
		const uint8_t *memory = op_of(plan)->fetches
						? end->host->memory + plan->local
						: end->peer->host->memory + plan->remote;

		check(!plan->is_spent || memcmp(memory, spent, plan->bytes) == 0);
		check(!plan->has_succeeded || !op_of(plan)->takes_receive ||
		      plan - end->plans < end->peer->received);
	}
	check(end->has_failed || memcmp(counter, &end->counter_total, ATOMIC_BYTES) == 0);
}

static void run_seed(uint64_t seed)
{
	set_up(seed);

	uint64_t deadline_ns = world.now_ns + PATIENCE_NS;

	for (uint64_t round = 1; !all_have_completed(); round++) {
		for (struct end *end = ends; end < ends + end_count; end++) {
			for (uint64_t n = world_pick(6); n && end->posted < end->count; n--)
				post_request(end);
			for (uint64_t n = world_pick(4); n; n--)
				offer_receive(end);
			poll_end(end);
			check_fetches(end);
		}
		world_run(1 + world_pick(round * round * round * NS_PER_US));
		check(world.now_ns < deadline_ns);
	}
	world_run(NS_PER_S);
	for (struct end *end = ends; end < ends + end_count; end++)
		poll_end(end);
	for (struct end *end = ends; end < ends + end_count; end++)
		check_outcome(end);
	for (size_t i = 0; i < PORT_WINDOWS; i++)
		check(!world.hosts[0].port.windows[i].in_flight_bytes &&
		      !world.hosts[1].port.windows[i].in_flight_bytes);
	for (struct end *end = ends; end < ends + end_count; end++) {
		qp_destroy(&end->qp);
		check(cq_destroy(&end->cq) == 0);
	}
}

static void traffic_survives_a_faulty_network(void **state)
{
	struct seeds seeds = seeds_chosen(DEFAULT_SEEDS);

	world_create();
	for (size_t i = 0; i < sizeof(noise); i++)
		noise[i] = world_pick(256);
	memset(spent, SPENT, sizeof(spent));
	for (uint64_t seed = seeds.first; seed < seeds.first + seeds.count; seed++)
		run_seed(seed);
	world_destroy();

	/* Otherwise nothing was proved. */
	static const enum drop_reason met[] = { DROP_BAD_ICRC,	   DROP_DUPLICATE,
						DROP_OUT_OF_ORDER, DROP_STRAY_RESPONSE,
						DROP_NO_RECEIVE,   DROP_BUSY };

	for (size_t i = 0; seeds.count >= DEFAULT_SEEDS && i < ARRAY_SIZE(met); i++)
		assert_true(world.drops[met[i]] > 0 && failed_requests > 0);
	assert_true(seeds.count < DEFAULT_SEEDS || overlapping_parts > 0);
	if (seeds.count >= DEFAULT_SEEDS && wide_crc_is_available())
		assert_true(world.stretched[0] > 0 && world.stretched[1] > 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(traffic_survives_a_faulty_network) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
