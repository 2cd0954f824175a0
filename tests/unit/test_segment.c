/* The heap that processes share. */

#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/segment.h"
#include "unit.h"

#define MIB ((size_t)1 << 20)
#define THREADS 4

static struct segment segment;

static int create(void **state)
{
	return segment_create(&segment, sizeof(struct segment_header));
}

static int destroy(void **state)
{
	segment_close(&segment);
	return 0;
}

static segment_ref take_and_fill(size_t bytes, uint8_t value)
{
	segment_ref ref;
	void *block = segment_alloc(&segment, bytes, &ref);

	assert_non_null(block);
	assert_ptr_equal(block, segment_at(&segment, ref));
	assert_int_equal((uintptr_t)block % (bytes < 4096 ? CACHE_LINE_BYTES : 4096), 0);
	assert_true(all_bytes_are(block, bytes, 0));
	memset(block, value, bytes);
	return ref;
}

static void test_blocks_are_aligned_apart_and_zero_when_used_again(void **state)
{
	static const size_t sizes[] = { 1, 64, 65, 4095, 4096, 4097, 16383, 16384, 16385, 100000 };
	segment_ref refs[ARRAY_SIZE(sizes)];

	for (int lap = 0; lap < 3; lap++) {
		for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
			refs[i] = take_and_fill(sizes[i], i + 1);
		for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
			assert_true(all_bytes_are(segment_at(&segment, refs[i]), sizes[i], i + 1));
			segment_free(&segment, refs[i], sizes[i]);
		}
	}
}

static void test_a_freed_block_serves_its_size_class_only(void **state)
{
	for (size_t bytes = 128; bytes <= MIB; bytes *= 4) {
		segment_ref ref = take_and_fill(bytes / 2 + 1, 1);

		segment_free(&segment, ref, bytes / 2 + 1);
		assert_int_not_equal(take_and_fill(bytes / 2, 2), ref);
		assert_int_not_equal(take_and_fill(bytes + 1, 3), ref);
		assert_int_equal(take_and_fill(bytes, 4), ref);
	}
}

static void test_a_large_block_goes_back_to_the_system(void **state)
{
	segment_ref ref = take_and_fill(8 * MIB, 1);
	struct stat before;
	struct stat after;

	assert_int_equal(fstat(segment.fd, &before), 0);
	segment_free(&segment, ref, 8 * MIB);
	assert_int_equal(fstat(segment.fd, &after), 0);
	assert_true(after.st_blocks < before.st_blocks / 2);
}

static void test_no_block_spans_two_chunks(void **state)
{
	segment_ref ref = 0;

	for (unsigned int i = 0; segment_chunk_of(ref) < 5; i++) {
		size_t bytes = (size_t)CACHE_LINE_BYTES << i % 14;

		ref = take_and_fill(bytes, 1);

		unsigned int chunk = segment_chunk_of(ref);

		assert_in_range(segment_offset(ref), segment_chunk_start(chunk),
				segment_chunk_start(chunk + 1) - bytes);
	}
}

static void test_a_full_segment_refuses_only_what_does_not_fit(void **state)
{
	struct segment_header *header = segment_root(&segment);
	segment_ref ref;

	header->capacity_bytes = 2 * MIB;
	assert_null(segment_alloc(&segment, MIB + 1, &ref));
	assert_int_equal(ref, 0);
	take_and_fill(MIB, 1);
	assert_null(segment_alloc(&segment, 1, &ref));
}

static void test_a_second_mapping_shares_blocks_and_free_lists(void **state)
{
	struct segment other;
	segment_ref again;

	assert_int_equal(segment_attach(&other, fd_adopt(dup(segment.fd))), 0);

	segment_ref ref = take_and_fill(2 * MIB, 7);

	assert_ptr_not_equal(segment_at(&other, ref), segment_at(&segment, ref));
	assert_true(all_bytes_are(segment_at(&other, ref), 2 * MIB, 7));
	assert_non_null(segment_alloc(&other, 2 * MIB, &again));
	assert_int_not_equal(again, ref);
	segment_free(&other, ref, 2 * MIB);
	segment_close(&other);
	assert_int_equal(take_and_fill(2 * MIB, 8), ref);
}

struct churner {
	pthread_t thread;
	uint8_t mark;
	unsigned int faults;
};

static void *churn(void *argument)
{
	struct churner *churner = argument;
	segment_ref held[4] = { 0 };
	unsigned int seed = churner->mark;

	for (int round = 0; round < 300000 && !churner->faults; round++) {
		segment_ref *ref = &held[rand_r(&seed) % ARRAY_SIZE(held)];
		uint8_t *block = segment_at(&segment, *ref);

		if (block) {
			churner->faults += !all_bytes_are(block, 64, churner->mark);
			segment_free(&segment, *ref, 64);
			*ref = 0;
		} else if ((block = segment_alloc(&segment, 64, ref))) {
			churner->faults += !all_bytes_are(block, 64, 0);
			memset(block, churner->mark, 64);
		} else {
			churner->faults++;
		}
	}
	return NULL;
}

static void test_threads_never_get_the_same_block(void **state)
{
	struct churner churners[THREADS];
	unsigned int faults = 0;

	for (int i = 0; i < THREADS; i++) {
		churners[i] = (struct churner){ .mark = i + 1 };
		assert_int_equal(pthread_create(&churners[i].thread, NULL, churn, &churners[i]), 0);
	}
	for (int i = 0; i < THREADS; i++) {
		pthread_join(churners[i].thread, NULL);
		faults += churners[i].faults;
	}
	assert_int_equal(faults, 0);
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, create, destroy)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(test_blocks_are_aligned_apart_and_zero_when_used_again),
		TEST(test_a_freed_block_serves_its_size_class_only),
		TEST(test_a_large_block_goes_back_to_the_system),
		TEST(test_no_block_spans_two_chunks),
		TEST(test_a_full_segment_refuses_only_what_does_not_fit),
		TEST(test_a_second_mapping_shares_blocks_and_free_lists),
		TEST(test_threads_never_get_the_same_block),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
