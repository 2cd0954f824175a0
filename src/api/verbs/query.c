/* What the device says about itself, its port and its addresses. */
#include <stdio.h>
#include <unistd.h>

#include "api/verbs/abi.h"
#include "base/identity.h"
#include "base/lid.h"
#include "carrier/adapter.h"

#define PORT_LINK_DISABLED 3
#define PORT_LINK_UP 5
#define ONE_VIRTUAL_LANE 1
#define CLOCK_KHZ 1000000 /* Timestamps are the nanoseconds of CLOCK_MONOTONIC. */

/* rdma-core's private enum for ibv_query_gid_type(), in which RoCE v1 is 0. */
#define SYSFS_GID_TYPE_ROCE_V2 1

int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned int index,
		       unsigned int *type);

static int check_port(uint32_t port)
{
	return require_equal("the port", port, PORT_NUMBER);
}

static int check_gid_index(uint32_t port, int index)
{
	return check_port(port) ?: require_range("the GID index", index, 0, GID_TABLE_LEN - 1);
}

static int check_gid_format(uint32_t flags, size_t entry_bytes)
{
	return require_equal("flags", flags, 0)
		       ?: require_room(entry_bytes, sizeof(struct ibv_gid_entry));
}

static void describe_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	const struct nic *nic = nic_of(context);

	memset(attr, 0, sizeof(*attr));
	snprintf(attr->fw_ver, sizeof(attr->fw_ver), FIRMWARE_VERSION);
	attr->node_guid = device_node_guid(context->device);
	attr->sys_image_guid = attr->node_guid;
	attr->max_mr_size = SIZE_MAX;
	attr->page_size_cap = ~(uint64_t)(getpagesize() - 1);
	attr->vendor_id = nic->settings.persona->vendor_id;
	attr->vendor_part_id = nic->settings.persona->vendor_part_id;
	attr->hw_ver = HARDWARE_VERSION;
	attr->device_cap_flags = IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_SYS_IMAGE_GUID |
				 IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_MEM_WINDOW |
				 IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS |
				 IBV_DEVICE_XRC;
	attr->max_qp = MAX_QP;
	attr->max_qp_wr = MAX_WR;
	attr->max_sge = MAX_SGE;
	attr->max_sge_rd = MAX_SGE;
	attr->max_cq = MAX_CQ;
	attr->max_cqe = MAX_CQE;
	attr->max_mr = MAX_MR;
	attr->max_mw = MAX_MW;
	attr->max_pd = MAX_PD;
	attr->max_ah = MAX_AH;
	attr->max_qp_rd_atom = MAX_RD_ATOMIC;
	attr->max_qp_init_rd_atom = MAX_INITIATOR_DEPTH;
	attr->max_res_rd_atom = MAX_RD_ATOMIC * MAX_QP;
	attr->atomic_cap = IBV_ATOMIC_HCA;
	attr->max_mcast_grp = MAX_MCAST_GROUPS;
	attr->max_mcast_qp_attach = MAX_MCAST_QPS;
	attr->max_total_mcast_qp_attach = MAX_MCAST_GROUPS * MAX_MCAST_QPS;
	attr->max_srq = MAX_SRQ;
	attr->max_srq_wr = MAX_WR;
	attr->max_srq_sge = MAX_SGE;
	attr->max_pkeys = 1;
	attr->local_ca_ack_delay = ACK_DELAY_CODE;
	attr->phys_port_cnt = 1;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	ENTER(CALL_ibv_query_device, as_errno);

	if (nic_of(context)->inherited)
		return as_errno(refuse_inherited());
	describe_device(context, attr);
	return 0;
}

/* It works in a forked child, which may want max_dm_size. See device/dm.h. */
static int query_device_ex(struct ibv_context *context,
			   const struct ibv_query_device_ex_input *input,
			   struct ibv_device_attr_ex *attr, size_t attr_bytes)
{
	ENTER(CALL_ibv_query_device_ex, as_errno);

	struct ibv_device_attr_ex full;

	if ((input && require_equal("comp_mask", input->comp_mask, 0)) ||
	    require_room(attr_bytes, sizeof(full.orig_attr)))
		return as_errno(-EINVAL);
	memset(&full, 0, sizeof(full));
	describe_device(context, &full.orig_attr);
	full.odp_caps = (struct ibv_odp_caps){
		.general_caps = IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
		.per_transport_caps = { ODP_FOR_RELIABLE, ODP_FOR_DATAGRAMS | IBV_ODP_SUPPORT_WRITE,
					ODP_FOR_DATAGRAMS },
	};
	full.xrc_odp_caps = ODP_FOR_SHARED;
	full.max_dm_size = MAX_DM_BYTES;
	full.completion_timestamp_mask = UINT64_MAX;
	full.hca_core_clock = CLOCK_KHZ;
	full.device_cap_flags_ex = full.orig_attr.device_cap_flags;
	full.cq_mod_caps.max_cq_count = MAX_CQ_MODERATION_COUNT;
	full.cq_mod_caps.max_cq_period = MAX_CQ_MODERATION_PERIOD_US;
	full.phys_port_cnt_ex = full.orig_attr.phys_port_cnt;
	copy_out(attr, attr_bytes, &full, sizeof(full));
	return 0;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
		      size_t attr_bytes)
{
	ENTER(CALL_ibv_query_port, as_errno);

	struct nic *nic = nic_of(context);
	const struct membership *membership = &to_adapter(nic)->membership;
	bool is_down =
		!nic->inherited && directory_is_down(membership->directory, membership->process);
	const struct ibv_port_attr full = {
		.state = is_down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
		.max_mtu = IBV_MTU_4096,
		.active_mtu = nic->active_mtu,
		.gid_tbl_len = GID_TABLE_LEN,
		.port_cap_flags = IBV_PORT_IP_BASED_GIDS,
		.max_msg_sz = MAX_MESSAGE_BYTES,
		.pkey_tbl_len = 1,
		.lid = port_lid(&nic->settings, &nic->gids),
		.max_vl_num = ONE_VIRTUAL_LANE,
		.active_width = PORT_WIDTH,
		.active_speed = PORT_SPEED,
		.phys_state = is_down ? PORT_LINK_DISABLED : PORT_LINK_UP,
		.link_layer = nic->settings.infiniband ? IBV_LINK_LAYER_INFINIBAND
						       : IBV_LINK_LAYER_ETHERNET,
	};

	if (nic_of(context)->inherited)
		return as_errno(refuse_inherited());
	if (check_port(port))
		return as_errno(-EINVAL);
	copy_out(attr, attr_bytes, &full, sizeof(full));
	return 0;
}

/* Only programs built before the structure grew call this by name. */
int(ibv_query_port)(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
	return query_port(context, port, (struct ibv_port_attr *)attr,
			  offsetof(struct ibv_port_attr, port_cap_flags2));
}

static int query_rt_values(struct ibv_context *context, struct ibv_values_ex *values)
{
	ENTER(CALL_ibv_query_rt_values_ex, as_errno);

	if (require_known(-EINVAL, "comp_mask", values->comp_mask, IBV_VALUES_MASK_RAW_CLOCK))
		return as_errno(-EINVAL);
	if (values->comp_mask)
		values->raw_clock = (struct timespec){ .tv_nsec = clock_now_ns() };
	return 0;
}

void query_ops_install(struct verbs_context *context)
{
	context->query_device_ex = query_device_ex;
	context->query_port = query_port;
	context->query_rt_values = query_rt_values;
}

static int read_gids(struct nic *nic, struct gid_table *gids)
{
	nic->ops->refresh_gids(nic);
	*gids = nic->gids;
	return 0;
}

static void describe_gid(const struct gid_table *gids, uint32_t index, void *entry,
			 size_t entry_bytes)
{
	struct ibv_gid_entry full = {
		.gid_index = index,
		.port_num = PORT_NUMBER,
		.gid_type = IBV_GID_TYPE_ROCE_V2,
		.ndev_ifindex = gids->entries[index].ifindex,
	};

	memcpy(&full.gid, &gids->entries[index].address, sizeof(full.gid));
	copy_out(entry, entry_bytes, &full, sizeof(full));
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
		      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_bytes)
{
	ENTER(CALL_ibv_query_gid_ex, as_errno);

	struct gid_table gids;

	if (check_gid_index(port, index) || check_gid_format(flags, entry_bytes))
		return as_errno(-EINVAL);

	int error = with_nic(context, read_gids(nic_of(context), &gids));

	if (error || index >= gids.count)
		return as_errno(error ? error : -ENODATA);
	describe_gid(&gids, index, entry, entry_bytes);
	return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
			     size_t max_entries, uint32_t flags, size_t entry_bytes)
{
	ENTER(CALL_ibv_query_gid_table, as_negative);

	struct gid_table gids;
	int error = with_nic(context, read_gids(nic_of(context), &gids));

	if (!error)
		error = check_gid_format(flags, entry_bytes)
				?: require(gids.count <= max_entries,
					   "max_entries is %zu, and there are %u GIDs", max_entries,
					   gids.count);
	if (error)
		return as_negative(error);
	for (uint32_t index = 0; index < gids.count; index++)
		describe_gid(&gids, index, (char *)entries + index * entry_bytes, entry_bytes);
	return gids.count;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	ENTER(CALL_ibv_query_gid, as_minus_one);

	struct ibv_gid_entry entry = { 0 };
	int error = _ibv_query_gid_ex(context, port, index, &entry, 0, sizeof(entry));

	if (error && error != ENODATA)
		return -1;
	*gid = entry.gid;
	return 0;
}

int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned int index,
		       unsigned int *type)
{
	ENTER(CALL_ibv_query_gid_type, as_minus_one);

	if (check_gid_index(port, index))
		return as_minus_one(-EINVAL);
	*type = SYSFS_GID_TYPE_ROCE_V2;
	return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
	ENTER(CALL_ibv_query_pkey, as_minus_one);

	if (check_port(port) || require_equal("the P_Key index", index, 0))
		return as_minus_one(-EINVAL);
	*pkey = htons(PORT_PKEY);
	return 0;
}

int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 pkey)
{
	ENTER(CALL_ibv_get_pkey_index, as_minus_one);

	if (check_port(port))
		return as_minus_one(-EINVAL);
	if (pkey != htons(PORT_PKEY))
		return as_minus_one(refuse(-ENOENT, "the P_Key is %#x; the port has only %#x",
					   ntohs(pkey), PORT_PKEY));
	return 0;
}
