/* What a loss costs in packets and time, and what the short cuts of the transport must refuse. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "packet/icrc.h"
#include "transport/sender.h"
#include "world.h"

#define MTU_BYTES 1024
#define PACKETS 60
#define FIRST_PSN (PSN_MASK - 20)
#define DELAY_NS (10 * NS_PER_US)
#define FIRST_PROBE_NS (3 * NS_PER_MS)
#define CQ_ENTRIES 16

static struct end {
	struct cq cq;
	struct qp qp;
} ends[2];

/* Of the packets that carry data, by their distance from FIRST_PSN. */
static unsigned int times_sent[16 * PACKETS];
static uint64_t lost_once; /* A bit for each of the first. */
static unsigned int acks_wanted;

static bool count_and_lose(const struct packet *packet)
{
	uint32_t index = psn_diff(packet->psn, FIRST_PSN);

	if (!packet->payload_bytes)
		return true;
	check(index < ARRAY_SIZE(times_sent));
	acks_wanted += packet->wants_ack;
	return times_sent[index]++ || index >= PACKETS || !(lost_once >> index & 1);
}

static unsigned int count_sent(void)
{
	unsigned int sum = 0;

	for (size_t i = 0; i < ARRAY_SIZE(times_sent); i++)
		sum += times_sent[i];
	return sum;
}

static int connect_ends(void **state)
{
	world_restart(1, false);
	world.faults.delay_ns = DELAY_NS;
	world.tap = count_and_lose;
	memset(times_sent, 0, sizeof(times_sent));
	lost_once = 0;
	for (int i = 0; i < 2; i++) {
		struct ibv_qp_init_attr_ex init = {
			.send_cq = &ends[i].cq.ibv,
			.recv_cq = &ends[i].cq.ibv,
			.cap = { 4, 4, 1, 1, 0 },
			.qp_type = IBV_QPT_RC,
			.comp_mask = IBV_QP_INIT_ATTR_PD,
			.pd = &world.hosts[i].pd.ibv,
		};

		ends[i] = (struct end){ 0 };
		check(!cq_init(&ends[i].cq, init.pd->context,
			       &(struct ibv_cq_init_attr_ex){ .cqe = CQ_ENTRIES }));
		check(!qp_init(&ends[i].qp, &init, &(struct qp_extras){ 0 }));
		for (size_t at = 0; at < (size_t)PACKETS * MTU_BYTES; at++)
			world.hosts[i].memory[at] = world_pick(256);
	}
	for (int i = 0; i < 2; i++)
		world_connect(&ends[i].qp, &ends[!i].qp, IBV_MTU_1024, FIRST_PSN, FIRST_PSN);
	return 0;
}

static int destroy_ends(void **state)
{
	for (int i = 0; i < 2; i++) {
		qp_destroy(&ends[i].qp);
		check(!cq_destroy(&ends[i].cq));
	}
	return 0;
}

static void stage(enum ibv_wr_opcode opcode, uint32_t packets)
{
	struct qp *qp = &ends[0].qp;
	struct ibv_sge sge = { 0, packets * MTU_BYTES, world.hosts[0].mr.ibv.lkey };
	struct wqe *wqe;

	check(!sq_begin(&qp->sq, opcode_find(opcode, IBV_QPT_RC), 0, IBV_SEND_SIGNALED, &wqe));
	check(!sq_set_sges(&qp->sq, wqe, &sge, 1));
	wqe->key = world.hosts[1].mr.ibv.rkey;
	wqe->address = 0;
	qp->sq.staged++;
}

static void post(enum ibv_wr_opcode opcode, uint32_t packets)
{
	stage(opcode, packets);
	check(!requester_post(&ends[0].qp));
}

static void transfer_within(enum ibv_wr_opcode opcode, uint32_t packets, uint64_t limit_ns)
{
	struct ibv_wc wc;
	uint64_t unused_ns;

	post(opcode, packets);
	world_run(limit_ns);
	assert_int_equal(cq_poll(&ends[0].cq, 1, &wc, &unused_ns), 1);
	assert_int_equal(wc.status, IBV_WC_SUCCESS);
	assert_memory_equal(world.hosts[0].memory, world.hosts[1].memory,
			    (size_t)packets * MTU_BYTES);
}

static void expect_only_the_lost_to_be_repeated(enum ibv_wr_opcode opcode)
{
	lost_once = 1 << 0 | 1 << 7 | 1 << 30;
	transfer_within(opcode, PACKETS, 10 * DELAY_NS);
	assert_int_equal(count_sent(), PACKETS + 3);
}

static void a_write_repeats_only_what_was_lost(void **state)
{
	expect_only_the_lost_to_be_repeated(IBV_WR_RDMA_WRITE);
}

static void a_read_repeats_only_what_was_lost(void **state)
{
	expect_only_the_lost_to_be_repeated(IBV_WR_RDMA_READ);
}

static void a_write_between_reads_strands_no_response(void **state)
{
	struct ibv_wc wcs[3];
	uint64_t unused_ns;

	lost_once = 1 << 0;
	post(IBV_WR_RDMA_READ, 4);
	post(IBV_WR_RDMA_WRITE, 1);
	post(IBV_WR_RDMA_READ, PACKETS - 5);
	world_run(10 * DELAY_NS);
	assert_int_equal(cq_poll(&ends[0].cq, 3, wcs, &unused_ns), 3);
	assert_int_equal(wcs[2].status, IBV_WC_SUCCESS);
	assert_memory_equal(world.hosts[0].memory, world.hosts[1].memory,
			    (size_t)(PACKETS - 5) * MTU_BYTES);
	assert_int_equal(count_sent(), PACKETS + 1);
}

static void a_long_gap_is_not_filled_packet_by_packet(void **state)
{
	lost_once = 0xfffff0;
	transfer_within(IBV_WR_RDMA_WRITE, PACKETS, 10 * DELAY_NS);
}

static void a_last_packet_is_soon_repeated_on_a_lossy_path(void **state)
{
	lost_once = 1 << 0 | 1 << 8;
	transfer_within(IBV_WR_RDMA_WRITE, 4, 10 * DELAY_NS);
	transfer_within(IBV_WR_RDMA_WRITE, 4, 10 * DELAY_NS);
	transfer_within(IBV_WR_RDMA_WRITE, 1, FIRST_PROBE_NS / 4);
	assert_int_equal(times_sent[8], 2);
}

static unsigned int count_acks_wanted_by_three_writes(void)
{
	struct ibv_wc wcs[3];
	uint64_t unused_ns;

	acks_wanted = 0;
	stage(IBV_WR_RDMA_WRITE, 2);
	stage(IBV_WR_RDMA_WRITE, 2);
	post(IBV_WR_RDMA_WRITE, 2);
	world_run(10 * DELAY_NS);
	assert_int_equal(cq_poll(&ends[0].cq, 3, wcs, &unused_ns), 3);
	return acks_wanted;
}

static void acks_are_dense_only_soon_after_a_gap(void **state)
{
	lost_once = 1 << 0;
	transfer_within(IBV_WR_RDMA_WRITE, 4, 10 * DELAY_NS);
	assert_int_equal(count_acks_wanted_by_three_writes(), 3);
	world_run(NS_PER_S);
	assert_int_equal(count_acks_wanted_by_three_writes(), 1);
}

static uint64_t asked_ns[MAX_RD_ATOMIC + 4];

static bool time_requests(const struct packet *packet)
{
	if (packet_operation(packet) == PACKET_READ)
		asked_ns[psn_diff(packet->psn, FIRST_PSN)] = world.now_ns;
	return true;
}

static void reads_beyond_the_depth_are_asked_for_together(void **state)
{
	struct ibv_wc wcs[ARRAY_SIZE(asked_ns)];
	uint64_t unused_ns;

	world.tap = time_requests;
	ends[0].qp.attr.max_rd_atomic = MAX_RD_ATOMIC;
	for (size_t i = 0; i < ARRAY_SIZE(wcs); i++) {
		post(IBV_WR_RDMA_READ, 1);
		world_run(DELAY_NS / ARRAY_SIZE(wcs));
	}
	world_run(10 * DELAY_NS);
	assert_int_equal(cq_poll(&ends[0].cq, ARRAY_SIZE(wcs), wcs, &unused_ns), ARRAY_SIZE(wcs));
	for (size_t i = MAX_RD_ATOMIC; i < ARRAY_SIZE(wcs); i++)
		assert_int_equal(asked_ns[i], asked_ns[3] + 2 * DELAY_NS);
}

static unsigned int parts_asked;

static bool count_requests(const struct packet *packet)
{
	parts_asked += packet_operation(packet) == PACKET_READ;
	return true;
}

/* Posts a READ, one of a packet, a third request and a WRITE. Returns how many parts go at once. */
static unsigned int count_first_parts(uint32_t parts, unsigned int flags, enum ibv_wr_opcode third,
				      unsigned int third_flags)
{
	struct sq *sq = &ends[0].qp.sq;
	struct ibv_wc wcs[4];
	uint64_t unused_ns;

	parts_asked = 0;
	stage(IBV_WR_RDMA_READ, parts * READ_PART_PACKETS);
	stage(IBV_WR_RDMA_READ, 1);
	stage(third, 1);
	sq_wqe(sq, sq->posted)->flags |= flags;
	sq_wqe(sq, sq->posted + 2)->flags |= third_flags;
	post(IBV_WR_RDMA_WRITE, 1);

	unsigned int count = parts_asked;

	world_run(20 * DELAY_NS);
	assert_int_equal(cq_poll(&ends[0].cq, 4, wcs, &unused_ns), 4);
	assert_int_equal(wcs[3].status, IBV_WC_SUCCESS);
	return count;
}

static void a_long_read_has_as_many_parts_out_as_reads_are_posted(void **state)
{
	world.tap = count_requests;
	ends[0].qp.attr.max_rd_atomic = MAX_RD_ATOMIC;
	ends[0].qp.connection->window->limit_bytes = WINDOW_MAX_BYTES;
	for (uint32_t parts = 1; parts <= 4; parts++) {
		assert_int_equal(count_first_parts(parts, 0, IBV_WR_RDMA_READ, 0), 3);
		assert_int_equal(count_first_parts(parts, IBV_SEND_FENCE, IBV_WR_RDMA_READ, 0), 3);
		assert_int_equal(count_first_parts(parts, 0, IBV_WR_RDMA_WRITE, 0), 2);
		assert_int_equal(count_first_parts(parts, 0, IBV_WR_RDMA_READ, IBV_SEND_FENCE), 2);
	}
	ends[0].qp.attr.max_rd_atomic = 1;
	assert_int_equal(count_first_parts(4, 0, IBV_WR_RDMA_READ, 0), 1);
}

static void a_long_round_trip_is_learnt(void **state)
{
	world.faults.delay_ns = 30 * NS_PER_MS;
	for (int i = 0; i < 8; i++)
		transfer_within(IBV_WR_RDMA_WRITE, 1, 3 * world.faults.delay_ns);
	assert_true(times_sent[0] > 1);
	assert_int_equal(times_sent[4] + times_sent[5] + times_sent[6] + times_sent[7], 4);
}

static struct packet to_responder(enum packet_operation operation, uint32_t index, uint32_t packets)
{
	return (struct packet){
		.opcode = operation,
		.qpn = ends[1].qp.ibv.qp_num,
		.psn = (FIRST_PSN + index) & PSN_MASK,
		.key = world.hosts[1].mr.ibv.rkey,
		.length = packets * MTU_BYTES,
		.payload = world.hosts[0].memory,
		.payload_bytes = MTU_BYTES,
	};
}

static void inject(enum packet_operation operation, uint32_t index, uint32_t packets)
{
	struct packet packet = to_responder(operation, index, packets);

	world_inject(&world.hosts[1], &packet);
	world_run(2 * DELAY_NS);
}

static uint32_t count_taken(void)
{
	return psn_diff(ends[1].qp.connection->receiver.expected_psn, FIRST_PSN);
}

static void an_atomic_write_with_too_short_a_payload_is_refused(void **state)
{
	struct packet packet = to_responder(PACKET_ATOMIC_WRITE, 0, 0);
	uint64_t refused = world.drops[DROP_REFUSED];
	uint8_t before[ATOMIC_BYTES];

	memcpy(before, world.hosts[1].memory, sizeof(before));
	packet.length = ATOMIC_BYTES;
	packet.payload_bytes = ATOMIC_BYTES / 2;
	world_inject(&world.hosts[1], &packet);
	world_run(2 * DELAY_NS);
	assert_int_equal(world.drops[DROP_REFUSED], refused + 1);
	assert_memory_equal(world.hosts[1].memory, before, sizeof(before));
}

static void what_follows_an_rnr_nak_is_not_kept(void **state)
{
	inject(PACKET_SEND_ONLY, 0, 1);
	inject(PACKET_WRITE_ONLY, 1, 1);
	inject(PACKET_WRITE_ONLY, 0, 1);
	assert_int_equal(count_taken(), 1);
}

static void what_was_kept_goes_when_its_gap_brings_an_rnr_nak(void **state)
{
	inject(PACKET_WRITE_ONLY, 1, 1);
	inject(PACKET_SEND_ONLY, 0, 1);
	inject(PACKET_WRITE_ONLY, 0, 1);
	assert_int_equal(count_taken(), 1);
}

static void what_was_kept_goes_when_some_of_it_brings_an_rnr_nak(void **state)
{
	inject(PACKET_SEND_ONLY, 1, 1);
	inject(PACKET_WRITE_ONLY, 2, 1);
	inject(PACKET_WRITE_ONLY, 0, 1);
	inject(PACKET_WRITE_ONLY, 1, 1);
	assert_int_equal(count_taken(), 2);
}

static void what_follows_a_gap_is_kept_only_for_a_while(void **state)
{
	inject(PACKET_WRITE_ONLY, 1, 1);
	inject(PACKET_WRITE_ONLY, 0, 1);
	assert_int_equal(count_taken(), 2);
	inject(PACKET_WRITE_ONLY, 3, 1);
	world_run(16 * NS_PER_MS);
	inject(PACKET_WRITE_ONLY, 2, 1);
	assert_int_equal(count_taken(), 3);
}

static void a_kept_packet_that_is_turned_away_is_counted_by_its_reason(void **state)
{
	memset(world.drops, 0, sizeof(world.drops));
	inject(PACKET_WRITE_ONLY, 1, 1);
	inject(PACKET_WRITE_MIDDLE, 3, 1);
	inject(PACKET_WRITE_ONLY, 0, 1);
	assert_int_equal(world.drops[DROP_OUT_OF_ORDER], 2);
	inject(PACKET_WRITE_ONLY, 2, 1);
	assert_int_equal(world.drops[DROP_REFUSED], 1);
}

static int first_operation;

static bool note_first_operation(const struct packet *packet)
{
	if (first_operation < 0)
		first_operation = packet_operation(packet);
	return true;
}

static int what_leads_a_reply(uint32_t index)
{
	struct packet request = to_responder(PACKET_WRITE_ONLY, index, 1);

	request.qpn = ends[0].qp.ibv.qp_num;
	request.key = world.hosts[0].mr.ibv.rkey;
	request.wants_ack = true;
	world.tap = note_first_operation;
	first_operation = -1;
	world_inject(&world.hosts[0], &request);
	world_run(2 * DELAY_NS);
	transfer_within(IBV_WR_RDMA_WRITE, 1, 10 * DELAY_NS);
	return first_operation;
}

/* ib_send_lat -e takes the first event after its post for that of the SEND. */
static void a_held_ack_leads_the_reply_of_a_program_that_awaits_events(void **state)
{
	struct arming *arming = &ends[0].cq.shared->arming;

	transfer_within(IBV_WR_RDMA_WRITE, 1, 10 * DELAY_NS);
	assert_int_equal(what_leads_a_reply(0), PACKET_WRITE_ONLY);
	arming->channel_fd = -1;
	arming_arm(arming, ARMED_FOR_NEXT);
	assert_int_equal(what_leads_a_reply(1), PACKET_ACK);
}

/* Offers a train of middle packets for a WRITE of @packets, and returns how many made a stretch. */
static uint32_t offer_stretch(uint32_t packets, unsigned int pad_bytes)
{
	enum {
		OFFERED = 8
	};
	static uint8_t train[OFFERED * PACKET_MAX_BYTES];
	struct host *host = &world.hosts[1];
	struct envelope envelope = envelope_reply(&ends[1].qp.connection->route.envelope, 0, 0);
	uint32_t length = BTH_BYTES + MTU_BYTES + pad_bytes + ICRC_BYTES;
	struct packet model;

	if (!wide_crc_is_available())
		skip();
	inject(PACKET_WRITE_FIRST, 0, packets);
	for (uint32_t i = 0; i < OFFERED; i++) {
		uint8_t *bytes = train + (size_t)i * length;
		struct packet packet = to_responder(PACKET_WRITE_MIDDLE, 1 + i, 0);

		packet_write(&envelope, 0, &packet, bytes);
		bytes[1] = pad_bytes << 4;
		/* As a stretch would count it, were it to take the pad for payload. */
		if (i && pad_bytes) {
			struct icrc_head head;

			icrc_write_head(&head, &envelope, 0, bytes, length, BTH_BYTES);
			icrc_store(bytes, length,
				   ~wide_crc(head.bytes, bytes + BTH_BYTES,
					     MTU_BYTES / WIDE_CRC_BLOCK_BYTES, NULL));
		} else {
			icrc_seal(&envelope, 0, bytes, length);
		}
	}
	assert_int_equal(packet_open(&envelope, train, length, &model), DROP_NONE);
	assert_true(port_receive(&host->port, &host->driver, &envelope, model.qpn, &model));

	uint32_t count =
		port_receive_stretch(&host->port, &host->driver, &model,
				     (struct stretch){ &envelope, 0, train, length, OFFERED - 1 });

	port_finish(&host->port, &host->driver);
	assert_int_equal(count_taken(), 2 + count);
	return count;
}

static void a_stretch_stops_short_of_the_end_of_its_write(void **state)
{
	assert_int_equal(offer_stretch(6, 0), 3);
}

static void a_padded_packet_begins_no_stretch(void **state)
{
	assert_int_equal(offer_stretch(PACKETS, 1), 0);
}

static int create_world(void **state)
{
	world_create();
	return 0;
}

static int destroy_world(void **state)
{
	world_destroy();
	return 0;
}

#define CONNECTED(test) cmocka_unit_test_setup_teardown(test, connect_ends, destroy_ends)

int main(void)
{
	const struct CMUnitTest tests[] = {
		CONNECTED(a_write_repeats_only_what_was_lost),
		CONNECTED(a_read_repeats_only_what_was_lost),
		CONNECTED(a_write_between_reads_strands_no_response),
		CONNECTED(a_long_gap_is_not_filled_packet_by_packet),
		CONNECTED(a_last_packet_is_soon_repeated_on_a_lossy_path),
		CONNECTED(acks_are_dense_only_soon_after_a_gap),
		CONNECTED(reads_beyond_the_depth_are_asked_for_together),
		CONNECTED(a_long_read_has_as_many_parts_out_as_reads_are_posted),
		CONNECTED(a_long_round_trip_is_learnt),
		CONNECTED(an_atomic_write_with_too_short_a_payload_is_refused),
		CONNECTED(what_follows_an_rnr_nak_is_not_kept),
		CONNECTED(what_was_kept_goes_when_its_gap_brings_an_rnr_nak),
		CONNECTED(what_was_kept_goes_when_some_of_it_brings_an_rnr_nak),
		CONNECTED(what_follows_a_gap_is_kept_only_for_a_while),
		CONNECTED(a_kept_packet_that_is_turned_away_is_counted_by_its_reason),
		CONNECTED(a_held_ack_leads_the_reply_of_a_program_that_awaits_events),
		CONNECTED(a_stretch_stops_short_of_the_end_of_its_write),
		CONNECTED(a_padded_packet_begins_no_stretch),
	};

	return cmocka_run_group_tests(tests, create_world, destroy_world);
}
