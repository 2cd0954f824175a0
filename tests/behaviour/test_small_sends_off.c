/* The switch that stops payloads from riding. It holds for a whole process, hence this program. */
#include <stdlib.h>

#include "harness.h"

static const uint32_t sizes[] = { 0, 1, 16, 17, 32, 33, 64, 65, 4096, 4097 };

__attribute__((constructor)) static void turn_riding_off(void)
{
	setenv("MLX5_SCATTER_TO_CQE", "0", 1);
}

TEST(the_payload_is_in_memory_before_the_poll)
{
	struct pair pair = rc_pair();

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		fill(pair.a->buffer, sizes[i]);
		post_recv(pair.b, new_recv(pair.b, i, sizes[i]));
		perform(pair.a, new_send(pair.a, IBV_WR_SEND, i, sizes[i]));
		assert_memory_equal(pair.b->buffer, pair.a->buffer, sizes[i]);
		assert_int_equal(expect_success(pair.b->recv_cq, i).byte_len, sizes[i]);
	}
}

TEST_EACH(the_same_bytes_arrive, transports)
{
	struct pair pair = pair_open((struct options){ .type = row->type });

	for (size_t i = 0; i < COUNT_OF(sizes); i++)
		if (row->type != IBV_QPT_UD || sizes[i] <= port_mtu_bytes(pair.a->context))
			expect_transfer(pair, IBV_WR_SEND, sizes[i]);
}
