/* Addresses in the form of a GID, as text and as socket addresses. */

#include "base/ip.h"
#include "unit.h"

static struct in6_addr parsed(const char *text)
{
	struct in6_addr address;

	assert_true(ip_parse(text, &address));
	return address;
}

static void test_each_address_is_of_its_kind_and_reads_back(void **state)
{
	static const struct {
		const char *text;
		bool v4, loopback, multicast, wildcard;
	} rows[] = {
		{ "192.0.2.1", .v4 = true },
		{ "127.255.0.9", .v4 = true, .loopback = true },
		{ "128.0.0.1", .v4 = true },
		{ "224.0.0.1", .v4 = true, .multicast = true },
		{ "240.0.0.1", .v4 = true },
		{ "0.0.0.0", .v4 = true, .wildcard = true },
		{ "2001:db8::7f00:1", .v4 = false },
		{ "::1", .loopback = true },
		{ "ff0e::1", .multicast = true },
		{ "::", .wildcard = true },
	};

	for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
		struct in6_addr address = parsed(rows[i].text);

		assert_string_equal(IP_TEXT(&address), rows[i].text);
		assert_int_equal(ip_is_v4(&address), rows[i].v4);
		assert_int_equal(ip_is_loopback(&address), rows[i].loopback);
		assert_int_equal(ip_is_multicast(&address), rows[i].multicast);
		assert_int_equal(ip_is_wildcard(&address), rows[i].wildcard);
	}
}

static void test_both_spellings_of_ipv4_are_one_address(void **state)
{
	struct in6_addr plain = parsed("192.0.2.1");
	struct in6_addr mapped = parsed("::ffff:c000:201");
	struct in6_addr other = parsed("::c000:201");

	assert_true(ip_equal(&plain, &mapped));
	assert_false(ip_equal(&plain, &other));
	assert_int_equal(ip_hash(&plain, 1), ip_hash(&mapped, 1));
	assert_int_not_equal(ip_hash(&plain, 1), ip_hash(&other, 1));
}

static void test_other_text_is_refused(void **state)
{
	const char *const texts[] = { "", "localhost", "1.2.3", "1.2.3.256", "::1 ", "fe80::1%lo" };
	struct in6_addr address;

	for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
		assert_false(ip_parse(texts[i], &address));
}

static void test_socket_addresses_keep_family_port_and_scope(void **state)
{
	struct in6_addr v4 = parsed("192.0.2.1");
	struct in6_addr v6 = parsed("fe80::1");
	struct in6_addr back;
	union socket_address socket;

	assert_int_equal(ip_to_socket(&v4, 4791, 7, &socket), sizeof(socket.v4));
	assert_int_equal(socket.any.sa_family, AF_INET);
	assert_int_equal(socket.v4.sin_port, htons(4791));
	assert_int_equal(ip_from_socket(&socket, &back), 4791);
	assert_true(ip_equal(&back, &v4));

	assert_int_equal(ip_to_socket(&v6, 4791, 7, &socket), sizeof(socket.v6));
	assert_int_equal(socket.v6.sin6_scope_id, 7);
	assert_int_equal(ip_from_socket(&socket, &back), 4791);
	assert_true(ip_equal(&back, &v6));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_each_address_is_of_its_kind_and_reads_back),
		cmocka_unit_test(test_both_spellings_of_ipv4_are_one_address),
		cmocka_unit_test(test_other_text_is_refused),
		cmocka_unit_test(test_socket_addresses_keep_family_port_and_scope),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
