/* Paths, and the IP header in a datagram's GRH area. */

#include <arpa/inet.h>

#include "device/address.h"
#include "unit.h"

static struct path path_between(const char *source, const char *destination)
{
	struct path path = { .traffic_class = 0xb8, .hop_limit = 64, .is_global = true };

	assert_int_equal(inet_pton(AF_INET6, source, &path.source), 1);
	assert_int_equal(inet_pton(AF_INET6, destination, &path.destination), 1);
	return path;
}

static void expect_round_trip(const struct path *path, uint32_t bytes, uint8_t grh[GRH_BYTES])
{
	struct path read;

	memset(grh, 0x66, GRH_BYTES); /* Left there, this would pass for IPv6. */
	path_write_grh(path, bytes, grh);
	assert_true(path_read_grh(grh, &read));
	assert_memory_equal(&read.source, &path->source, sizeof(read.source));
	assert_memory_equal(&read.destination, &path->destination, sizeof(read.destination));
	assert_int_equal(read.flow_label, path->flow_label);
	assert_int_equal(read.traffic_class, path->traffic_class);
	assert_int_equal(read.hop_limit, path->hop_limit);
	assert_true(read.is_global);
}

/* The words but the checksum add up to 0x24831, which folds to 0x4833, the inverse of 0xb7cc. */
static void test_ipv4_known_answer(void **state)
{
	struct path path = path_between("::ffff:192.168.0.1", "::ffff:192.168.0.127");
	uint8_t grh[GRH_BYTES];

	expect_round_trip(&path, 97, grh);
	assert_true(all_bytes_are(grh, 20, 0));
	assert_memory_equal(grh + 20, "\x45\xb8\x00\x98\0\0\x40\0\x40\x11\xb7\xcc", 12);
	assert_memory_equal(grh + 32, "\xc0\xa8\x00\x01\xc0\xa8\x00\x7f", 8);
}

static void test_ipv4_checksum_holds_wherever_the_carries_fall(void **state)
{
	struct path path = path_between("::ffff:255.255.255.254", "::ffff:239.255.0.0");
	uint8_t grh[GRH_BYTES];

	for (uint32_t host = 0; host <= UINT16_MAX; host++) {
		uint32_t sum = 0;

		path.destination.s6_addr16[7] = host;
		path_write_grh(&path, 0, grh);
		for (int at = 20; at < GRH_BYTES; at += 2)
			sum += grh[at] << 8 | grh[at + 1];
		assert_int_equal(sum % 0xffff, 0);
	}
}

static void test_ipv6_known_answer(void **state)
{
	struct path path = path_between("fd00::1", "fd00::2");
	uint8_t grh[GRH_BYTES];

	path.flow_label = 0xfedcb;
	expect_round_trip(&path, 97, grh);
	assert_memory_equal(grh, "\x6b\x8f\xed\xcb\x00\x84\x11\x40", 8);
	assert_memory_equal(grh + 8, &path.source, 16);
	assert_memory_equal(grh + 24, &path.destination, 16);
}

static void test_ipv6_source_that_looks_like_an_ipv4_header(void **state)
{
	struct path path = path_between("fd00::4500:98", "fd00::2");
	uint8_t grh[GRH_BYTES];

	expect_round_trip(&path, 0, grh);
	assert_int_equal(grh[20], 0x45);
}

static void test_ipv4_header_after_bytes_that_look_like_ipv6(void **state)
{
	struct path path = path_between("::ffff:10.0.0.1", "::ffff:10.0.0.2");
	uint8_t grh[GRH_BYTES];
	struct path read;

	path_write_grh(&path, 0, grh);
	grh[0] = 0x60;
	assert_true(path_read_grh(grh, &read));
	assert_memory_equal(&read.source, &path.source, sizeof(read.source));
}

static void test_an_empty_area_holds_no_header(void **state)
{
	assert_false(path_read_grh((uint8_t[GRH_BYTES]){ 0 }, &(struct path){ 0 }));
}

static void test_hash_matches_only_the_opposite_path(void **state)
{
	struct path out = path_between("::ffff:10.0.0.1", "::ffff:10.0.0.2");
	struct path back = path_between("::ffff:10.0.0.2", "::ffff:10.0.0.1");

	assert_int_equal(path_hash(&out, false), path_hash(&back, true));
	assert_int_not_equal(path_hash(&out, false), path_hash(&back, false));
	out.is_global = false;
	assert_int_equal(path_hash(&out, false), 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_ipv4_known_answer),
		cmocka_unit_test(test_ipv4_checksum_holds_wherever_the_carries_fall),
		cmocka_unit_test(test_ipv6_known_answer),
		cmocka_unit_test(test_ipv6_source_that_looks_like_an_ipv4_header),
		cmocka_unit_test(test_ipv4_header_after_bytes_that_look_like_ipv6),
		cmocka_unit_test(test_an_empty_area_holds_no_header),
		cmocka_unit_test(test_hash_matches_only_the_opposite_path),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
