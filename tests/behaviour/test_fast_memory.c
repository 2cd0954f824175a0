/* --fast-memory moves pages under the program's feet, which must notice nothing. */
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fast_fixture.h"

#define ROUNDS 200

WITH_FAST_MEMORY

TEST(contents_survive_registration_and_deregistration)
{
	struct pair pair = rc_pair();
	uint8_t *memory = filled_pages(BYTES);

	for (int life = 0; life < 3; life++) {
		const uint8_t *before = copy_of(memory, BYTES);
		struct ibv_mr *mr = new_mr(pair.b->pd, memory, BYTES, ACCESS_ALL);

		expect_moved(memory);
		assert_memory_equal(memory, before, BYTES);
		expect_reached(pair, mr, 0, BYTES);
		before = copy_of(memory, BYTES);
		assert_int_equal(destroy(mr), 0);
		assert_false(is_moved(memory));
		assert_memory_equal(memory, before, BYTES);
	}
	/* Allocators count on this. */
	assert_int_equal(madvise(memory, BYTES, MADV_DONTNEED), 0);
	assert_true(all_zero(memory, BYTES));
}

TEST(partial_pages_stay_where_they_are)
{
	struct pair pair = rc_pair();
	uint8_t *memory = filled_pages(4 * PAGE);
	const uint8_t *before = copy_of(memory, 4 * PAGE);
	struct ibv_mr *mr = new_mr(pair.b->pd, memory + 100, 3 * PAGE, ACCESS_ALL);

	assert_false(is_moved(memory) || is_moved(memory + 3 * PAGE));
	expect_moved(memory + PAGE);
	expect_moved(memory + 2 * PAGE);
	expect_reached(pair, mr, 0, 3 * PAGE);
	expect_reached(pair, mr, PAGE - 101, 2);
	expect_reached(pair, mr, PAGE - 100, 2 * PAGE);
	expect_reached(pair, mr, PAGE, 2 * PAGE);
	assert_memory_equal(memory, before, 100);
	assert_memory_equal(memory + 3 * PAGE + 100, before + 3 * PAGE + 100, PAGE - 100);
}

TEST(overlapping_regions_see_the_same_bytes_and_outlive_each_other)
{
	struct pair pair = rc_pair();
	uint8_t *memory = filled_pages(BYTES);
	struct ibv_mr *middle = new_mr(pair.b->pd, memory + 4 * PAGE, 4 * PAGE, ACCESS_ALL);
	struct ibv_mr *whole = new_mr(pair.b->pd, memory, BYTES, ACCESS_ALL);
	struct ibv_mr *sliver = new_mr(pair.b->pd, memory + 5 * PAGE + 1, 10, ACCESS_ALL);

	expect_reached(pair, whole, 0, BYTES);
	expect_reached(pair, middle, 0, 4 * PAGE);
	assert_int_equal(destroy(middle), 0);
	expect_moved(memory + 5 * PAGE);
	expect_reached(pair, whole, PAGE + 3, 10 * PAGE);
	assert_int_equal(destroy(whole), 0);
	assert_false(is_moved(memory) || is_moved(memory + 4 * PAGE));
	expect_reached(pair, sliver, 0, 10);
}

static int register_own_stack(void *pd)
{
	uint8_t stack[4 * 65536] = { 0 };
	struct ibv_mr *mr = ibv_reg_mr(pd, stack, sizeof(stack), ACCESS_ALL);

	return !mr || is_moved(stack + sizeof(stack) / 2) || ibv_dereg_mr(mr);
}

TEST(stacks_and_file_and_shared_mappings_take_the_ordinary_path)
{
	struct pair pair = rc_pair();
	int file = memfd_create("test", MFD_CLOEXEC);
	const int kinds[] = { MAP_SHARED, MAP_PRIVATE, MAP_SHARED | MAP_ANONYMOUS };

	assert_int_equal(register_own_stack(pair.b->pd), 0);
	assert_int_equal(background_finish(background_start(register_own_stack, pair.b->pd)), 0);
	assert_int_equal(ftruncate(file, BYTES), 0);
	for (size_t i = 0; i < COUNT_OF(kinds); i++) {
		uint8_t *memory = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, kinds[i], file, 0);
		struct ibv_mr *mr = new_mr(pair.b->pd, memory, BYTES, ACCESS_ALL);

		assert_false(is_moved(memory));
		expect_reached(pair, mr, 0, BYTES);
		assert_int_equal(destroy(mr), 0);
		munmap(memory, BYTES);
	}
	close(file);
}

/* Runs @check in a child, and expects it to return true. */
static void expect_of_child(bool (*check)(uint8_t *memory, const uint8_t *before), uint8_t *memory,
			    void (*meanwhile)(struct pair, const struct ibv_mr *, size_t, size_t),
			    struct pair pair, const struct ibv_mr *mr)
{
	const uint8_t *before = copy_of(memory, BYTES);
	int ends[2], status;
	char token = 0;

	assert_int_equal(pipe(ends), 0);

	pid_t child = fork();

	if (!child)
		_exit(read(ends[0], &token, 1) != 1 || !check(memory, before));
	if (meanwhile)
		meanwhile(pair, mr, 0, BYTES);
	before = copy_of(memory, BYTES);
	assert_int_equal(write(ends[1], &token, 1), 1);
	assert_int_equal(waitpid(child, &status, 0), child);
	close(ends[0]);
	close(ends[1]);
	assert_int_equal(status, 0);
	assert_memory_equal(memory, before, BYTES);
}

static bool finds_it_unchanged_and_wipes_it(uint8_t *memory, const uint8_t *before)
{
	bool is_same = !memcmp(memory, before, BYTES);

	memset(memory, 0, BYTES);
	return is_same;
}

TEST(a_child_gets_its_own_copy)
{
	struct pair pair = rc_pair();
	uint8_t *memory = filled_pages(BYTES);
	struct ibv_mr *mr = new_mr(pair.b->pd, memory, BYTES, ACCESS_ALL);

	expect_of_child(finds_it_unchanged_and_wipes_it, memory, expect_reached, pair, mr);
	expect_reached(pair, mr, 0, BYTES);
	new_mr(pair.b->pd, memory, BYTES, ACCESS_ALL);
	expect_moved(memory);
}

static bool has_it_moved(uint8_t *memory, const uint8_t *before)
{
	struct ibv_pd *pd = open_in_child();

	return pd && ibv_reg_mr(pd, memory, BYTES, ACCESS_ALL) &&
	       is_moved(memory) == has_effect() && finds_it_unchanged_and_wipes_it(memory, before);
}

TEST(a_child_can_have_its_copy_moved_in_turn)
{
	struct pair pair = rc_pair();
	uint8_t *memory = filled_pages(BYTES);

	expect_of_child(has_it_moved, memory, expect_reached, pair,
			new_mr(pair.b->pd, memory, BYTES, ACCESS_ALL));
}

/* As a registration cache has it, which deregisters late. */
TEST(a_new_region_reaches_the_memory_that_replaced_an_old_one)
{
	struct pair pair = rc_pair();
	uint8_t *memory = filled_pages(BYTES);
	struct ibv_mr *old = new_mr(pair.b->pd, memory, BYTES, ACCESS_ALL);

	expect_reached(pair, old, 0, BYTES);
	assert_ptr_equal(mmap(memory + PAGE, 2 * PAGE, PROT_READ | PROT_WRITE,
			      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
			 memory + PAGE);

	struct ibv_mr *sliver = new_mr(pair.b->pd, memory + PAGE + 8, 8, ACCESS_ALL);

	expect_reached(pair, sliver, 0, 8);
	expect_reached(pair, new_mr(pair.b->pd, memory, BYTES, ACCESS_ALL), 0, BYTES);

	const uint8_t *before = copy_of(memory, BYTES);

	assert_int_equal(destroy(old), 0);
	assert_memory_equal(memory, before, BYTES);
}

TEST(what_replaces_unmapped_pages_is_left_alone_at_deregistration)
{
	uint8_t *memory = filled_pages(BYTES);
	struct ibv_mr *mr = new_mr(new_pd(new_context()), memory, BYTES, ACCESS_ALL);

	assert_ptr_equal(mmap(memory, PAGE, PROT_READ | PROT_WRITE,
			      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
			 memory);
	fill(memory, BYTES);
	assert_int_equal(mprotect(memory + 2 * PAGE, PAGE, PROT_READ), 0);

	const uint8_t *before = copy_of(memory, BYTES);

	assert_int_equal(destroy(mr), 0);
	assert_memory_equal(memory, before, BYTES);
	assert_int_equal(getentropy(memory + 2 * PAGE, 1), -1);
	assert_int_equal(getentropy(memory + 3 * PAGE, 1), 0);
}

/* As realloc() does. */
TEST(registered_memory_can_be_moved_and_grown)
{
	struct pair pair = rc_pair();
	uint8_t *memory = map_isolated(BYTES);
	uint8_t *elsewhere = new_pages(2 * BYTES);

	fill(memory, BYTES);

	const uint8_t *before = copy_of(memory, BYTES);
	struct ibv_mr *mr = new_mr(pair.b->pd, memory, BYTES, ACCESS_ALL);

	new_mr(pair.b->pd, filled_pages(BYTES), BYTES, ACCESS_ALL);
	assert_ptr_equal(mremap(memory, BYTES, 2 * BYTES, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere),
			 elsewhere);
	assert_true(all_zero(elsewhere + BYTES, BYTES));
	memcpy(elsewhere + BYTES, before, BYTES);
	assert_int_equal(destroy(mr), 0);
	assert_false(is_moved(elsewhere));
	assert_memory_equal(elsewhere, before, BYTES);
	assert_memory_equal(elsewhere + BYTES, before, BYTES);
}

/* As on a card, which has pinned them. */
TEST(a_request_to_unmapped_pages_goes_to_the_old_ones)
{
	struct pair pair = rc_pair();
	uint8_t *memory = map_isolated(BYTES);
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_RDMA_WRITE, 1, BYTES);

	aim_at(wr, new_mr(pair.b->pd, memory, BYTES, ACCESS_ALL), 0);
	assert_int_equal(munmap(memory, BYTES), 0);
	expect_outcome(pair.a, wr, has_effect() ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
}

struct counter {
	volatile uint64_t *word;
	struct pair pair;
	struct ibv_send_wr *wr;
	atomic_bool must_stop;
	_Atomic uint64_t count;
};

static int count_by_stores(void *argument)
{
	struct counter *counter = argument;

	for (; !counter->must_stop; counter->count++)
		++*counter->word;
	return 0;
}

static int count_by_atomics(void *argument)
{
	struct counter *counter = argument;
	struct ibv_send_wr *bad;
	struct ibv_wc wc;

	for (; !counter->must_stop; counter->count++) {
		if (ibv_post_send(counter->pair.a->qp, counter->wr, &bad) ||
		    !poll_within(counter->pair.a->send_cq, &wc, PATIENCE_MS) || wc.status)
			return 1;
	}
	return 0;
}

static const struct {
	const char *name;
	int (*count)(void *counter);
} writers[] = { { "a thread", count_by_stores }, { "a peer", count_by_atomics } };

/* The word's own region is older, and so does not keep its page moved. */
TEST_EACH(nothing_is_lost_of_what_is_written_meanwhile, writers)
{
	struct pair pair = rc_pair();
	uint8_t *memory = new_pages(BYTES);
	struct counter counter = { .word = (uint64_t *)memory,
				   .pair = pair,
				   .wr = new_send(pair.a, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 8) };

	aim_at(counter.wr, new_mr(pair.b->pd, memory, 8, ACCESS_ALL), 0);
	counter.wr->wr.atomic.compare_add = 1;

	struct background *writer = background_start(row->count, &counter);

	for (int round = 0; round < ROUNDS; round++) {
		uint64_t deadline_ns = deadline_after_ms(PATIENCE_MS);
		uint64_t count = counter.count;

		while (counter.count == count && keep_waiting(deadline_ns))
			continue;
		assert_int_equal(destroy(new_mr(pair.b->pd, memory, BYTES, ACCESS_ALL)), 0);
	}
	counter.must_stop = true;
	assert_int_equal(background_finish(writer), 0);
	assert_in_range(counter.count, ROUNDS, UINT64_MAX);
	assert_int_equal(*counter.word, counter.count);
}

static void *idle(void *unused)
{
	pause();
	return NULL;
}

static bool moves_only_while_alone(uint8_t *memory, const uint8_t *before)
{
	struct ibv_pd *pd = refuse_call(SYS_userfaultfd, EPERM) ? open_in_child() : NULL;
	pthread_t thread;

	return pd && ibv_reg_mr(pd, memory, PAGE, ACCESS_ALL) && is_moved(memory) == has_effect() &&
	       !pthread_create(&thread, NULL, idle, NULL) &&
	       ibv_reg_mr(pd, memory + PAGE, PAGE, ACCESS_ALL) && !is_moved(memory + PAGE) &&
	       !memcmp(memory, before, BYTES);
}

TEST(without_userfaultfd_only_a_program_with_one_thread_has_its_pages_moved)
{
	need_to_be_alone();
	expect_of_child(moves_only_while_alone, filled_pages(BYTES), NULL, (struct pair){ 0 },
			NULL);
}

TEST(regions_beyond_the_limit_take_the_ordinary_path)
{
	const size_t count = 1100;
	struct pair pair = rc_pair();
	uint8_t *memory = new_pages(count * PAGE);
	struct ibv_mr *first = new_mr(pair.b->pd, memory, PAGE, ACCESS_ALL);
	struct ibv_mr *last = first;

	for (size_t i = 1; i < count; i++)
		last = new_mr(pair.b->pd, memory + i * PAGE, PAGE, ACCESS_ALL);
	expect_moved(first->addr);
	assert_false(is_moved(last->addr));
	expect_reached(pair, first, 0, PAGE);
	expect_reached(pair, last, 0, PAGE);
}
