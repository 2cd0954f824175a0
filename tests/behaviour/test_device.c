/* Device, port, GID and P_Key queries, and what an address may name. */
#include "harness.h"

#define FOREIGN_ADDRESS 0xc6336407 /* 198.51.100.7, reserved for documentation. */

TEST(the_device_list_is_counted_and_terminated)
{
	int count = -1;
	struct ibv_device **devices = ibv_get_device_list(&count);

	require(devices && count >= 1, "no device");
	assert_null(devices[count]);
	assert_string_equal(ibv_get_device_name(devices[0]), "uroce0");
	ibv_free_device_list(devices);
}

TEST(the_device_is_a_channel_adapter_with_an_identity)
{
	struct ibv_context *context = new_context();
	struct ibv_device_attr attr = query_device(context).orig_attr;

	assert_int_equal(context->device->node_type, IBV_NODE_CA);
	assert_int_equal(context->device->transport_type, IBV_TRANSPORT_IB);
	assert_int_not_equal(attr.node_guid, 0);
	assert_int_equal(attr.node_guid, ibv_get_device_guid(context->device));
	assert_in_range(attr.vendor_id, 1, 0xfffffe);
	assert_int_equal(attr.vendor_part_id, 4125);
	assert_int_equal(attr.phys_port_cnt, 1);
	assert_int_equal(attr.atomic_cap, IBV_ATOMIC_HCA);
}

TEST(the_plain_and_extended_queries_agree)
{
	struct ibv_context *context = new_context();
	struct ibv_device_attr_ex extended = query_device(context);
	struct ibv_device_attr plain;

	assert_int_equal(ibv_query_device(context, &plain), 0);
	assert_memory_equal(&plain, &extended.orig_attr,
			    offsetof(struct ibv_device_attr, phys_port_cnt) + 1);
}

/* Programs built against other headers pass other sizes to the same entry point. */
TEST(the_extended_query_fills_exactly_the_size_of_the_caller)
{
	const size_t sizes[] = { offsetof(struct ibv_device_attr_ex, hca_core_clock), 768 };
	const size_t unknown_from = 640;
	struct ibv_context *context = new_context();
	uint8_t *answer = new_zeroed(KIB);

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		memset(answer, 0xee, KIB);
		assert_int_equal(verbs_get_ctx(context)->query_device_ex(context, NULL,
									 (void *)answer, sizes[i]),
				 0);
		for (size_t at = sizes[i]; at < KIB; at++)
			assert_int_equal(answer[at], 0xee);
	}
	assert_true(all_zero(answer + unknown_from, sizes[1] - unknown_from));
}

TEST(the_port_is_active_ethernet)
{
	struct ibv_port_attr port = query_port(new_context());

	assert_int_equal(port.state, IBV_PORT_ACTIVE);
	assert_int_equal(port.link_layer, IBV_LINK_LAYER_ETHERNET);
	assert_int_equal(port.lid, 1);
	assert_in_range(port.active_mtu, IBV_MTU_1024, port.max_mtu);
	assert_true(port.max_msg_sz >= 1U << 30);
}

TEST(other_ports_do_not_exist)
{
	struct ibv_context *context = new_context();
	struct ibv_port_attr port;
	union ibv_gid gid;

	assert_int_equal(ibv_query_port(context, 0, &port), EINVAL);
	assert_int_equal(ibv_query_port(context, PORT + 1, &port), EINVAL);
	assert_int_equal(ibv_query_gid(context, PORT + 1, 0, &gid), -1);
}

TEST(the_first_four_gids_hold_one_ipv4_address)
{
	struct ibv_context *context = new_context();
	union ibv_gid first = own_address(context, 0).grh.dgid;
	union ibv_gid prefix = ipv4_gid(0);

	assert_memory_equal(first.raw, prefix.raw, 12);
	assert_false(all_zero(&first.raw[12], 4));
	for (int index = 1; index < 4; index++) {
		union ibv_gid gid = own_address(context, index).grh.dgid;

		assert_memory_equal(&gid, &first, sizeof(gid));
	}
}

TEST(each_gid_slot_is_roce_v2_or_empty)
{
	struct ibv_context *context = new_context();
	int slots = query_port(context).gid_tbl_len;
	int empty = 0;

	for (int index = 0; index < slots; index++) {
		union ibv_gid gid = own_address(context, index).grh.dgid;
		struct ibv_gid_entry entry;
		int error = ibv_query_gid_ex(context, PORT, index, &entry, 0);

		if (all_zero(&gid, sizeof(gid))) {
			assert_int_equal(error, ENODATA);
			empty++;
			continue;
		}
		assert_int_equal(error, 0);
		assert_int_equal(entry.gid_type, IBV_GID_TYPE_ROCE_V2);
		assert_int_equal(entry.gid_index, index);
		assert_int_equal(entry.port_num, PORT);
		assert_int_not_equal(entry.ndev_ifindex, 0);
		assert_memory_equal(&entry.gid, &gid, sizeof(gid));
	}
	assert_in_range(empty, 1, slots - 4);
}

TEST(a_gid_query_with_bad_arguments_is_refused)
{
	struct ibv_context *context = new_context();
	int slots = query_port(context).gid_tbl_len;
	struct ibv_gid_entry entry;

	assert_int_equal(ibv_query_gid(context, PORT, slots, &entry.gid), -1);
	assert_int_equal(ibv_query_gid_ex(context, PORT, slots, &entry, 0), EINVAL);
	assert_int_equal(ibv_query_gid_ex(context, PORT + 1, 0, &entry, 0), EINVAL);
	assert_int_equal(ibv_query_gid_ex(context, PORT, 0, &entry, 1), EINVAL);
}

TEST(the_gid_table_lists_the_filled_slots)
{
	struct ibv_context *context = new_context();
	int slots = query_port(context).gid_tbl_len;
	struct ibv_gid_entry *table = new_zeroed(slots * sizeof(*table));
	ssize_t listed = ibv_query_gid_table(context, table, slots, 0);
	ssize_t filled = 0;

	for (int index = 0; index < slots; index++) {
		struct ibv_gid_entry entry;

		if (ibv_query_gid_ex(context, PORT, index, &entry, 0) == 0)
			assert_memory_equal(&entry, &table[filled++], sizeof(entry));
	}
	assert_int_equal(listed, filled);
	assert_int_equal(ibv_query_gid_table(context, table, filled - 1, 0), -EINVAL);
}

TEST(the_default_partition_is_at_index_zero)
{
	struct ibv_context *context = new_context();
	__be16 pkey = 0;

	assert_int_equal(ibv_query_pkey(context, PORT, 0, &pkey), 0);
	assert_int_equal(pkey, 0xffff);
	assert_int_equal(ibv_get_pkey_index(context, PORT, pkey), 0);
	assert_int_equal(ibv_get_pkey_index(context, PORT, htons(0x8123)), -1);
	assert_int_equal(ibv_query_pkey(context, PORT, query_port(context).pkey_tbl_len, &pkey),
			 -1);
}

TEST(fork_needs_no_preparation)
{
	assert_int_equal(ibv_fork_init(), 0);
	assert_int_equal(ibv_is_fork_initialized(), IBV_FORK_UNNEEDED);
}

TEST(closing_one_context_leaves_the_others_working)
{
	struct ibv_context *first = new_context();
	struct pair pair = rc_pair();

	assert_int_equal(destroy(first), 0);
	expect_traffic(pair);
}

static void expect_traffic_through(enum ibv_qp_type type, struct ibv_ah_attr address)
{
	struct pair pair = pair_create((struct options){ .type = type });

	pair.a->attr.ah_attr = address;
	pair.b->attr.ah_attr = address;
	if (type == IBV_QPT_UD)
		pair.a->ah = new_ah(pair.a->pd, address);
	expect_traffic(pair_connect(pair));
}

TEST_EACH(traffic_flows_with_the_gid_indexes_that_people_hard_code, transports)
{
	const int indexes[] = { 0, 1, 3 };

	for (size_t i = 0; i < COUNT_OF(indexes); i++)
		expect_traffic_through(row->type, own_address(new_context(), indexes[i]));
}

TEST_EACH(an_address_with_only_the_lid_means_this_host, transports)
{
	uint16_t lid = query_port(new_context()).lid;

	expect_traffic_through(row->type, (struct ibv_ah_attr){ .dlid = lid, .port_num = PORT });
}

TEST(a_connected_qp_needs_neither_grh_nor_lid)
{
	expect_traffic_through(IBV_QPT_RC, (struct ibv_ah_attr){ .port_num = PORT });
}

TEST(an_address_handle_needs_a_grh_or_a_lid)
{
	struct ibv_ah_attr address = { .port_num = PORT };

	expect_refused(ibv_create_ah(new_pd(new_context()), &address), EINVAL);
}

TEST(an_address_handle_needs_a_real_port_and_source_gid)
{
	struct ibv_pd *pd = new_pd(new_context());
	struct ibv_ah_attr bad_port = own_address(pd->context, 0);
	struct ibv_ah_attr bad_source = bad_port;

	bad_port.port_num = PORT + 1;
	bad_source.grh.sgid_index = UINT8_MAX;
	expect_refused(ibv_create_ah(pd, &bad_port), EINVAL);
	expect_refused(ibv_create_ah(pd, &bad_source), EINVAL);
}

TEST(an_address_handle_for_another_host_is_refused_with_a_reason)
{
	struct ibv_pd *pd = new_pd(new_context());
	struct ibv_ah_attr address = own_address(pd->context, 0);

	address.grh.dgid = ipv4_gid(FOREIGN_ADDRESS);
	stderr_capture();

	struct ibv_ah *ah = ibv_create_ah(pd, &address);
	int error = errno;

	assert_int_equal(stderr_release_and_count_lines(), 1);
	assert_null(ah);
	assert_int_equal(error, ENETUNREACH);
}

TEST(connecting_to_another_host_is_refused_with_a_reason)
{
	struct endpoint *endpoint = endpoint_create((struct options){ 0 });

	endpoint_bring_up(endpoint, IBV_QPS_INIT);
	endpoint->attr.ah_attr.grh.dgid = ipv4_gid(FOREIGN_ADDRESS + 1);
	stderr_capture();

	int error = endpoint_modify(endpoint, IBV_QPS_RTR, required_mask(IBV_QPT_RC, IBV_QPS_RTR));

	assert_int_equal(stderr_release_and_count_lines(), 1);
	assert_int_equal(error, ENETUNREACH);
	expect_state(endpoint, IBV_QPS_INIT);
}
