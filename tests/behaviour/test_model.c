/*
 * Random lists of requests on RC, against a model that is nothing but memcpy() on two arrays.
 * TEST_SEED=N repeats the run that printed N.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "harness.h"

#define LISTS 300
#define MAX_LIST 16
#define MAX_PIECES 4
#define MAX_GAP_BYTES 16

/*
 * Each buffer starts with a common area: a sends from its own, and one-sided requests meet in b's.
 * Then each request of a list has a slot, for what it fetches in a and what it sends in b.
 */
#define COMMON_BYTES (16 * KIB)
#define SLOT_BYTES (12 * KIB)
#define USED_BYTES (COMMON_BYTES + MAX_LIST * SLOT_BYTES)

struct request {
	struct ibv_send_wr wr;
	struct ibv_recv_wr recv;
	struct ibv_sge local[MAX_PIECES];
	struct ibv_sge remote[MAX_PIECES]; /* The receive's pieces, or the one-sided target. */
	uint32_t bytes;
};

struct model {
	struct pair pair;
	uint64_t random;
	uint64_t next_id;
	uint8_t a[USED_BYTES];
	uint8_t b[USED_BYTES];
};

static uint32_t below(struct model *model, uint32_t bound)
{
	model->random = model->random * 6364136223846793005ULL + 1442695040888963407ULL;
	return (model->random >> 33) % bound;
}

static uint32_t random_size(struct model *model)
{
	const uint32_t borders[] = { 1, 32, 64, 1024, 4096 };

	if (below(model, 2))
		return borders[below(model, COUNT_OF(borders))] + below(model, 3) - 1;
	return below(model, 9000);
}

/* Cuts @bytes into pieces, some perhaps empty, from @offset on. Returns their number. */
static int random_pieces(struct model *model, struct ibv_sge *sges, const struct ibv_mr *mr,
			 size_t offset, uint32_t bytes)
{
	int count = 1 + below(model, MAX_PIECES);

	for (int i = 0; i < count; i++) {
		uint32_t piece = i == count - 1 ? bytes : below(model, bytes + 1);

		offset += below(model, MAX_GAP_BYTES);
		sges[i] = sge_in(mr, offset, piece);
		offset += piece;
		bytes -= piece;
	}
	return count;
}

static uint8_t *mirror(uint8_t *copy, const struct endpoint *endpoint, uint64_t address)
{
	return copy + (address - (uintptr_t)endpoint->buffer);
}

static void choose_atomic(struct model *model, struct request *request, size_t slot)
{
	struct ibv_send_wr *wr = &request->wr;
	size_t target = below(model, 8) * sizeof(uint64_t);

	request->bytes = sizeof(uint64_t);
	request->local[0] = sge_in(model->pair.a->mr, slot, request->bytes);
	request->remote[0] = sge_in(model->pair.b->mr, target, request->bytes);
	wr->num_sge = 1;
	wr->wr.atomic.swap = model->random;
	wr->wr.atomic.compare_add = ~model->random;
	if (below(model, 2))
		memcpy(&wr->wr.atomic.compare_add, model->b + target, sizeof(uint64_t));
}

static void choose_transfer(struct model *model, struct request *request, size_t slot)
{
	struct pair pair = model->pair;
	struct ibv_send_wr *wr = &request->wr;
	bool fetches = returns_data(wr->opcode);
	uint32_t bytes = random_size(model);

	request->bytes = bytes;
	wr->num_sge = random_pieces(model, request->local, pair.a->mr,
				    fetches ? slot : below(model, 4 * KIB), bytes);
	if (!fetches && bytes <= pair.a->granted.max_inline_data && below(model, 2))
		wr->send_flags |= IBV_SEND_INLINE;
	if (is_send(wr->opcode))
		request->recv.num_sge = random_pieces(model, request->remote, pair.b->mr, slot,
						      bytes + below(model, 2) * below(model, 100));
	else
		request->remote[0] = sge_in(pair.b->mr, below(model, 4 * KIB), bytes);
}

static void choose(struct model *model, struct request *request, size_t index)
{
	size_t slot = COMMON_BYTES + index * SLOT_BYTES;
	struct ibv_send_wr *wr = &request->wr;

	*request = (struct request){
		.wr = { .wr_id = model->next_id, .sg_list = request->local },
		.recv = { .wr_id = model->next_id, .sg_list = request->remote },
	};
	model->next_id++;
	wr->opcode = operations[below(model, COUNT_OF(operations))].opcode;
	wr->send_flags = below(model, 2) ? IBV_SEND_SIGNALED : 0;
	wr->imm_data = below(model, INT32_MAX);
	if (is_atomic(wr->opcode))
		choose_atomic(model, request, slot);
	else
		choose_transfer(model, request, slot);
	aim(wr, request->remote[0].addr, request->remote[0].lkey);
}

/* Gives the address in a model's array of each byte of a list of pieces, in turn. */
struct cursor {
	uint8_t *copy;
	const struct endpoint *endpoint;
	const struct ibv_sge *sge;
	uint32_t used;
};

static uint8_t *next_byte(struct cursor *cursor)
{
	for (; cursor->used == cursor->sge->length; cursor->sge++)
		cursor->used = 0;
	return mirror(cursor->copy, cursor->endpoint, cursor->sge->addr + cursor->used++);
}

static void apply(struct model *model, const struct request *request)
{
	const struct ibv_send_wr *wr = &request->wr;
	struct cursor local = { model->a, model->pair.a, request->local, 0 };
	struct cursor remote = { model->b, model->pair.b, request->remote, 0 };
	struct cursor *from = returns_data(wr->opcode) ? &remote : &local;
	struct cursor *to = returns_data(wr->opcode) ? &local : &remote;

	for (uint32_t i = 0; i < request->bytes; i++)
		*next_byte(to) = *next_byte(from);
	if (!is_atomic(wr->opcode))
		return;

	uint8_t *target = mirror(model->b, model->pair.b, request->remote[0].addr);
	uint64_t value;

	memcpy(&value, target, sizeof(value));
	if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		value += wr->wr.atomic.compare_add;
	else if (value == wr->wr.atomic.compare_add)
		value = wr->wr.atomic.swap;
	memcpy(target, &value, sizeof(value));
}

static void post_receives(struct pair pair, struct request *list, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (takes_receive(list[i].wr.opcode))
			post_recv(pair.b, &list[i].recv);
}

static void expect_completions(struct pair pair, const struct request *request)
{
	const struct ibv_send_wr *wr = &request->wr;

	if (wr->send_flags & IBV_SEND_SIGNALED)
		assert_int_equal(expect_success(pair.a->send_cq, wr->wr_id).opcode,
				 completion_opcode(wr->opcode));
	if (!takes_receive(wr->opcode))
		return;

	struct ibv_wc wc = expect_success(pair.b->recv_cq, wr->wr_id);

	assert_int_equal(wc.byte_len, request->bytes);
	assert_int_equal(wc.wc_flags, has_immediate(wr->opcode) ? IBV_WC_WITH_IMM : 0);
	if (has_immediate(wr->opcode))
		assert_int_equal(wc.imm_data, wr->imm_data);
}

static void run_list(struct model *model)
{
	struct request list[MAX_LIST];
	size_t count = 1 + below(model, MAX_LIST);
	size_t early_receives = below(model, 4) ? count : below(model, count);

	for (size_t i = 0; i < count; i++) {
		choose(model, &list[i], i);
		apply(model, &list[i]);
		list[i].wr.next = i + 1 < count ? &list[i + 1].wr : NULL;

		/* Without the fence, a READ may see what a later request writes. */
		if (i > 0 && returns_data(list[i - 1].wr.opcode))
			list[i].wr.send_flags |= IBV_SEND_FENCE;
	}
	list[count - 1].wr.send_flags |= IBV_SEND_SIGNALED;
	post_receives(model->pair, list, early_receives);
	post_send(model->pair.a, &list[0].wr);
	post_receives(model->pair, list + early_receives, count - early_receives);
	for (size_t i = 0; i < count; i++)
		expect_completions(model->pair, &list[i]);
}

static const struct {
	const char *name;
	struct options options;
} connections[] = {
	{ "plain", { .cqe = 63, .cap.max_recv_wr = MAX_LIST } },
	{ "SRQ and long inline data", { .with_srq = true, .cap.max_inline_data = 1024 } },
};

TEST_EACH(memory_and_completions_match_the_model, connections)
{
	const char *chosen_seed = getenv("TEST_SEED");
	struct model *model = new_zeroed(sizeof(*model));

	model->random = chosen_seed ? strtoull(chosen_seed, NULL, 0) : clock_ns(CLOCK_REALTIME);
	print_message("TEST_SEED=%" PRIu64 "\n", model->random);
	model->pair = pair_open(row->options);
	for (size_t i = 0; i < COMMON_BYTES; i++) {
		model->a[i] = model->pair.a->buffer[i] = below(model, UINT8_MAX + 1);
		model->b[i] = model->pair.b->buffer[i] = below(model, UINT8_MAX + 1);
	}
	for (int list = 0; list < LISTS; list++) {
		run_list(model);
		require(!memcmp(model->a, model->pair.a->buffer, USED_BYTES),
			"the requester's memory differs after list %d", list);
		require(!memcmp(model->b, model->pair.b->buffer, USED_BYTES),
			"the responder's memory differs after list %d", list);
	}
	expect_no_wc(model->pair.a->send_cq);
	expect_unharmed(model->pair.b);
}
