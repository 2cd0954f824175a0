/* Address handles, and the address that answers a datagram. */
#include <stdlib.h>

#include "api/verbs/abi.h"
#include "device/address.h"

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	struct ah *ah = calloc(1, sizeof(*ah));

	return as_object(ah, ah ? with_nic(pd->context, ah_init(ah, pd, attr)) : -ENOMEM);
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	int error = with_nic(ah->context, (ah_destroy(to_ah(ah)), 0));

	if (!error)
		free(to_ah(ah));
	return as_errno(error);
}

static int route_back(struct nic *nic, const struct ibv_grh *grh, struct ibv_global_route *route)
{
	struct path path;

	if (!grh || !path_read_grh((const uint8_t *)grh, &path))
		return -EPROTONOSUPPORT;

	int index = gid_index_of(nic, &path.destination);

	if (index < 0)
		return index;
	memcpy(&route->dgid, &path.source, sizeof(route->dgid));
	route->sgid_index = index;
	route->flow_label = path.flow_label;
	route->traffic_class = path.traffic_class;
	route->hop_limit = path.hop_limit;
	return 0;
}

int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc,
			struct ibv_grh *grh, struct ibv_ah_attr *attr)
{
	*attr = (struct ibv_ah_attr){
		.dlid = wc->slid,
		.sl = wc->sl,
		.src_path_bits = wc->dlid_path_bits,
		.is_global = !!(wc->wc_flags & IBV_WC_GRH),
		.port_num = port,
	};
	if (port != PORT_NUMBER)
		return as_minus_one(-EINVAL);
	if (!attr->is_global)
		return 0;
	return as_minus_one(with_nic(context, route_back(nic_of(context), grh, &attr->grh)));
}

struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh,
				     uint8_t port)
{
	struct ibv_ah_attr attr;

	return ibv_init_ah_from_wc(pd->context, port, wc, grh, &attr) ? NULL
								      : ibv_create_ah(pd, &attr);
}
