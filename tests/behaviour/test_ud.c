/* Datagrams: the GRH area, replies, Q_Keys and multicast. */
#include <netinet/ip.h>

#include "harness.h"

#define PAYLOAD_BYTES 100
#define IPV4_HEADER_AT 20
#define TRAFFIC_CLASS 0x28
#define HOP_LIMIT 17
#define MULTICAST_QPN 0xffffff
#define OWN_QKEY_BIT 0x80000000U

/* The IPv4, UDP, base and datagram headers, and the ICRC. */
#define PACKET_OVERHEAD_BYTES (20 + 8 + 12 + 8 + 4)

static const struct options datagram = { .type = IBV_QPT_UD };

/* Sends PAYLOAD_BYTES through an address with unusual values, and returns b's completion. */
static struct ibv_wc send_marked(struct pair pair)
{
	struct ibv_ah_attr address = own_address(pair.a->context, 0);

	address.grh.traffic_class = TRAFFIC_CLASS;
	address.grh.hop_limit = HOP_LIMIT;
	pair.a->ah = new_ah(pair.a->pd, address);
	fill(pair.a->buffer, PAYLOAD_BYTES);
	post_recv(pair.b, new_recv(pair.b, 2, KIB));
	perform(pair.a, new_send(pair.a, IBV_WR_SEND, 1, PAYLOAD_BYTES));
	return expect_success(pair.b->recv_cq, 2);
}

static struct iphdr received_header(const struct endpoint *endpoint)
{
	struct iphdr header;

	memcpy(&header, endpoint->buffer + IPV4_HEADER_AT, sizeof(header));
	return header;
}

static uint16_t ones_complement_sum(const uint8_t *bytes, size_t count)
{
	uint32_t sum = 0;

	for (size_t i = 0; i < count; i += 2)
		sum += bytes[i] << 8 | bytes[i + 1];
	while (sum >> 16)
		sum = (sum & 0xffff) + (sum >> 16);
	return sum;
}

TEST(the_completion_counts_the_grh_area_and_names_the_sender)
{
	struct pair pair = pair_open(datagram);
	struct ibv_wc wc = send_marked(pair);

	assert_int_equal(wc.byte_len, 140);
	assert_int_equal(wc.opcode, IBV_WC_RECV);
	assert_int_equal(wc.wc_flags, IBV_WC_GRH);
	assert_int_equal(wc.qp_num, pair.b->qp->qp_num);
	assert_int_equal(wc.src_qp, pair.a->qp->qp_num);
	assert_int_equal(wc.sl, 2); /* UCX reads it as "the header is IPv4". */
	assert_memory_equal(pair.b->buffer + GRH_BYTES, pair.a->buffer, PAYLOAD_BYTES);
}

TEST(the_grh_area_ends_with_a_valid_ipv4_header)
{
	struct pair pair = pair_open(datagram);
	union ibv_gid gid = own_address(pair.a->context, 0).grh.dgid;

	memset(pair.b->buffer, 0x66, GRH_BYTES);
	send_marked(pair);

	struct iphdr header = received_header(pair.b);

	assert_true(all_zero(pair.b->buffer, IPV4_HEADER_AT));
	assert_int_equal(pair.b->buffer[IPV4_HEADER_AT], 0x45);
	assert_int_equal(header.tos, TRAFFIC_CLASS);
	assert_int_equal(ntohs(header.tot_len), PACKET_OVERHEAD_BYTES + PAYLOAD_BYTES);
	assert_int_equal(header.ttl, HOP_LIMIT);
	assert_int_equal(header.protocol, IPPROTO_UDP);
	assert_memory_equal(&header.saddr, &gid.raw[12], 4);
	assert_memory_equal(&header.daddr, &gid.raw[12], 4);
	assert_int_equal(ones_complement_sum(pair.b->buffer + IPV4_HEADER_AT, sizeof(header)),
			 0xffff);
}

TEST(a_completion_and_its_header_make_a_working_reply_address)
{
	struct pair pair = pair_open(datagram);
	struct ibv_wc wc = send_marked(pair);
	struct ibv_grh *grh = (struct ibv_grh *)pair.b->buffer;
	struct ibv_ah_attr reply;

	assert_int_equal(ibv_init_ah_from_wc(pair.b->context, PORT, &wc, grh, &reply), 0);
	assert_true(reply.is_global);
	assert_int_equal(reply.port_num, PORT);
	assert_int_equal(reply.grh.traffic_class, TRAFFIC_CLASS);
	assert_memory_equal(&reply.grh.dgid, &pair.a->attr.ah_attr.grh.dgid, sizeof(union ibv_gid));

	pair.b->ah = own(OBJECT_AH, ibv_create_ah_from_wc(pair.b->pd, &wc, grh, PORT));
	pair.b->attr.dest_qp_num = wc.src_qp;
	expect_traffic((struct pair){ pair.b, pair.a });
}

TEST(a_header_of_no_known_family_makes_no_reply_address)
{
	struct pair pair = pair_open(datagram);
	struct ibv_wc wc = send_marked(pair);

	assert_null(ibv_create_ah_from_wc(pair.b->pd, &wc, &(struct ibv_grh){ 0 }, PORT));
}

TEST(the_grh_area_may_lie_in_other_entries_than_the_payload)
{
	struct pair pair = pair_open(datagram);
	struct ibv_recv_wr *recv = new_recv(pair.b, 2, IPV4_HEADER_AT);

	recv->sg_list[1] = sge_in(pair.b->mr, KIB, GRH_BYTES - IPV4_HEADER_AT);
	recv->sg_list[2] = sge_in(pair.b->mr, 2 * KIB, PAYLOAD_BYTES);
	recv->num_sge = 3;
	fill(pair.a->buffer, PAYLOAD_BYTES);
	post_recv(pair.b, recv);
	perform(pair.a, new_send(pair.a, IBV_WR_SEND, 1, PAYLOAD_BYTES));
	expect_success(pair.b->recv_cq, 2);
	assert_int_equal(pair.b->buffer[KIB], 0x45);
	assert_memory_equal(pair.b->buffer + 2 * KIB, pair.a->buffer, PAYLOAD_BYTES);
}

TEST(a_source_qp_number_above_255_survives)
{
	struct endpoint *a = endpoint_create(datagram);

	for (int tries = 0; a->qp->qp_num <= UINT8_MAX && tries <= UINT8_MAX; tries++)
		a = endpoint_create((struct options){ .type = IBV_QPT_UD, .sibling = a });

	struct ibv_wc wc = send_marked(pair_connect(pair_of(a, endpoint_create(datagram))));

	assert_in_range(wc.src_qp, UINT8_MAX + 1, MULTICAST_QPN - 1);
	assert_int_equal(wc.src_qp, a->qp->qp_num);
}

TEST(one_qp_talks_to_many)
{
	struct endpoint *hub = endpoint_open(datagram);

	for (int i = 0; i < 5; i++) {
		struct pair pair = pair_of(hub, endpoint_open(datagram));

		expect_traffic(pair);
		expect_traffic((struct pair){ pair.b, pair.a });
	}
}

TEST(a_message_may_fill_the_mtu_and_no_more)
{
	struct pair pair = pair_open(datagram);
	uint32_t mtu = port_mtu_bytes(pair.a->context);

	expect_transfer(pair, IBV_WR_SEND, mtu);
	post_recv(pair.b, new_recv(pair.b, 2, BUFFER_BYTES));
	expect_outcome(pair.a, new_send(pair.a, IBV_WR_SEND, 1, mtu + 1), IBV_WC_LOC_LEN_ERR);
	expect_state(pair.a, IBV_QPS_SQE);
	expect_unharmed(pair.b);
}

static const struct {
	const char *name;
	uint32_t sender;
	uint32_t request;
	uint32_t receiver;
	bool arrives;
} qkeys[] = {
	{ "the request's matches", 1, 2, 2, true },
	{ "only the sender's matches", 2, 1, 2, false },
	{ "zero matches", 1, 0, 0, true },
	{ "bit 31 takes the sender's, which matches", 2, OWN_QKEY_BIT | 1, 2, true },
	{ "bit 31 takes the sender's, which differs", 1, OWN_QKEY_BIT | 2, 2, false },
};

/* An empty message with the right key follows, and takes the receive if the first did not. */
TEST_EACH(the_qkey_decides_whether_a_message_arrives, qkeys)
{
	struct pair pair = pair_create(datagram);
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_SEND, 0, SMALL_BYTES);

	pair.a->attr.qkey = row->sender;
	pair.b->attr.qkey = row->receiver;
	pair_connect(pair);
	post_recvs(pair.b, 2);
	wr->wr.ud.remote_qkey = row->request;
	perform(pair.a, wr);
	wr->wr.ud.remote_qkey = row->receiver;
	wr->num_sge = 0;
	perform(pair.a, wr);
	assert_int_equal(expect_success(pair.b->recv_cq, 0).byte_len,
			 GRH_BYTES + (row->arrives ? SMALL_BYTES : 0));
}

TEST(the_qkey_can_change_while_the_qp_runs)
{
	struct pair pair = pair_open(datagram);
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_SEND, 0, 0);

	expect_traffic(pair);
	pair.b->attr.qkey = QKEY + 1;
	assert_int_equal(endpoint_modify(pair.b, IBV_QPS_RTS, IBV_QP_QKEY), 0);
	post_recvs(pair.b, 1);
	post_sends(pair.a, IBV_WR_SEND, 1);
	wr->wr.ud.remote_qkey = QKEY + 1;
	post_send(pair.a, wr);
	assert_int_equal(expect_success(pair.b->recv_cq, 0).byte_len, GRH_BYTES);
}

static struct endpoint *new_listener(struct options options)
{
	struct endpoint *listener = endpoint_open(options);

	post_recvs(listener, 4);
	return listener;
}

static struct endpoint *new_member(unsigned int group)
{
	struct endpoint *member = new_listener(datagram);

	new_membership(member->qp, group);
	return member;
}

/* The payload lies apart from the receive buffers, since the sender may be a member. */
static void send_to_group(struct endpoint *sender, unsigned int group)
{
	struct ibv_ah_attr address = own_address(sender->context, 0);
	struct ibv_send_wr *wr = new_send(sender, IBV_WR_SEND, 0, 0);

	address.grh.dgid = multicast_gid(group);
	wr->wr.ud.ah = new_ah(sender->pd, address);
	wr->wr.ud.remote_qpn = MULTICAST_QPN;
	wr->sg_list[0] = sge_in(sender->mr, KIB, SMALL_BYTES);
	fill(sender->buffer + KIB, SMALL_BYTES);
	perform(sender, wr);
}

static void expect_one_copy(const struct endpoint *member, const struct endpoint *sender,
			    unsigned int group)
{
	struct ibv_wc wc = next_wc(member->recv_cq);
	struct iphdr header = received_header(member);
	union ibv_gid gid = multicast_gid(group);

	assert_int_equal(wc.status, IBV_WC_SUCCESS);
	assert_int_equal(wc.byte_len, GRH_BYTES + SMALL_BYTES);
	assert_int_equal(wc.qp_num, member->qp->qp_num);
	assert_int_equal(wc.src_qp, sender->qp->qp_num);
	assert_memory_equal(&header.daddr, &gid.raw[12], 4);
	assert_memory_equal(member->buffer + GRH_BYTES, sender->buffer + KIB, SMALL_BYTES);
	expect_no_wc(member->recv_cq);
}

TEST(each_member_of_a_group_gets_one_copy_and_nobody_else)
{
	struct endpoint *sender = new_listener(datagram);
	struct endpoint *members[] = { new_member(0), new_member(0), new_member(0) };
	struct endpoint *outsider = new_member(1);

	send_to_group(sender, 0);
	for (size_t i = 0; i < COUNT_OF(members); i++)
		expect_one_copy(members[i], sender, 0);
	expect_no_wc(outsider->recv_cq);
	expect_no_wc(sender->recv_cq);
}

TEST(members_that_cannot_receive_do_not_hinder_the_others)
{
	struct endpoint *sender = endpoint_open(datagram);
	struct endpoint *without_receive = endpoint_open(datagram);
	struct endpoint *other_qkey = new_member(0);

	new_membership(without_receive->qp, 0);
	other_qkey->attr.qkey++;
	assert_int_equal(endpoint_modify(other_qkey, IBV_QPS_RTS, IBV_QP_QKEY), 0);

	struct endpoint *member = new_member(0);

	send_to_group(sender, 0);
	expect_one_copy(member, sender, 0);
	expect_unharmed(other_qkey);
	expect_unharmed(without_receive);
}

TEST(a_member_hears_itself_unless_it_was_created_not_to)
{
	struct endpoint *hearing = new_member(0);
	struct endpoint *blocking = new_listener((struct options){
		.type = IBV_QPT_UD, .create_flags = IBV_QP_CREATE_BLOCK_SELF_MCAST_LB });

	new_membership(blocking->qp, 0);
	send_to_group(hearing, 0);
	expect_one_copy(hearing, hearing, 0);
	expect_one_copy(blocking, hearing, 0);
	send_to_group(blocking, 0);
	expect_one_copy(hearing, blocking, 0);
	expect_no_wc(blocking->recv_cq);
}

TEST(attaching_and_detaching_take_effect_at_once)
{
	struct endpoint *sender = endpoint_open(datagram);
	struct endpoint *witness = new_member(0);
	struct endpoint *guest = new_member(1);

	send_to_group(sender, 0);
	expect_one_copy(witness, sender, 0);

	struct membership *membership = new_membership(guest->qp, 0);

	send_to_group(sender, 0);
	expect_one_copy(witness, sender, 0);
	expect_one_copy(guest, sender, 0);

	assert_int_equal(destroy(membership), 0);
	send_to_group(sender, 0);
	expect_one_copy(witness, sender, 0);
	send_to_group(sender, 1);
	expect_one_copy(guest, sender, 1);
}

/* The one detach that ends the test must also undo both. */
TEST(attaching_twice_is_attaching_once)
{
	struct endpoint *sender = endpoint_open(datagram);
	struct endpoint *member = new_member(0);
	union ibv_gid gid = multicast_gid(0);

	assert_int_equal(ibv_attach_mcast(member->qp, &gid, 0), 0);
	send_to_group(sender, 0);
	expect_one_copy(member, sender, 0);
}

TEST(a_message_for_an_empty_group_succeeds)
{
	struct endpoint *sender = new_listener(datagram);

	send_to_group(sender, 0);
	expect_unharmed(sender);
}

TEST(an_attached_qp_is_busy)
{
	struct endpoint *member = endpoint_open(datagram);
	struct membership *membership = new_membership(member->qp, 0);

	assert_int_equal(destroy(member->qp), EBUSY);
	assert_int_equal(destroy(membership), 0);
	assert_int_equal(destroy(member->qp), 0);
}

TEST(only_a_ud_qp_and_a_multicast_gid_can_be_attached)
{
	struct endpoint *member = new_member(0);
	union ibv_gid group = multicast_gid(1);

	assert_int_equal(ibv_attach_mcast(rc_pair().a->qp, &group, 0), EINVAL);
	assert_int_equal(ibv_attach_mcast(member->qp, &member->attr.ah_attr.grh.dgid, 0), EINVAL);
	assert_int_equal(ibv_detach_mcast(member->qp, &group, 0), EINVAL);
}
