#include "api/rdmacm/connect.h"

#include "api/rdmacm/address.h"
#include "api/rdmacm/device.h"
#include "api/rdmacm/event.h"
#include "api/rdmacm/id.h"
#include "api/rdmacm/qp.h"
#include "api/rdmacm/reasons.h"
#include "base/random.h"
#include "device/limits.h"

static int call_with(struct cma_id *id, enum cm_call_type type)
{
	return cma_call_for(id, &(struct cm_call){ .type = type });
}

/* Puts a program's private data into a message of @type, after @skip bytes. */
static int add_private_data(struct cm_message *message, enum cm_type type, size_t skip,
			    const void *data, uint8_t bytes)
{
	if (!data)
		return 0;
	if (require_range("private_data_len", bytes, 0, cm_private_bytes(type) - skip))
		return -EINVAL;
	memcpy(message->private_data + skip, data, bytes);
	return 0;
}

/* No more READs than this are ever on the wire, whatever either side could ask for. */
static uint8_t usable_depth(uint8_t depth)
{
	return min_u64(depth, MAX_RD_ATOMIC);
}

/* No length travels, so the program gets the whole field. */
static void show_message(struct cma_event *event, size_t skip)
{
	const struct cm_message *message = &event->notice.message;
	struct rdma_conn_param *shown = &event->rdma.param.conn;

	/* These two begin the parameters of a datagram id too. */
	shown->private_data = message->private_data + skip;
	shown->private_data_len = cm_private_bytes(message->type) - skip;
	if (message->type != CM_REQ && message->type != CM_REP)
		return;
	shown->responder_resources = usable_depth(message->initiator_depth);
	shown->initiator_depth = usable_depth(message->responder_resources);
	shown->flow_control = message->flow_control;
	shown->retry_count = message->retry_count;
	shown->rnr_retry_count = message->rnr_retry_count;
	shown->srq = message->srq;
	shown->qp_num = message->qpn;
}

static void note_peer_terms(struct cma_id *id, const struct cm_message *message)
{
	id->terms.peer_qpn = message->qpn;
	id->terms.sq_psn = message->psn;
	id->terms.rnr_retry_count = message->rnr_retry_count;
	id->terms.responder_resources = usable_depth(message->initiator_depth);
	id->terms.initiator_depth = usable_depth(message->responder_resources);
	id->remote_ece = (struct ibv_ece){ message->ece_vendor, message->ece_options, 0 };
}

/* What a REQ and a REP both say. @terms holds the depths to use where the program names none. */
static int describe_qp(const struct cma_id *id, const struct rdma_conn_param *param,
		       const struct cma_terms *terms, struct cm_message *message)
{
	const struct ibv_qp *qp = id->rdma.qp;
	const struct rdma_conn_param defaults = {
		.responder_resources = RDMA_MAX_RESP_RES,
		.initiator_depth = RDMA_MAX_INIT_DEPTH,
		.retry_count = MAX_RETRY_COUNT,
		.rnr_retry_count = MAX_RETRY_COUNT,
	};

	if (!param && !qp && !cma_is_datagram(id))
		return refuse(-EINVAL, "the id has no QP, and there is no conn_param to name one");
	param = param ? param : &defaults;
	*message = (struct cm_message){
		.transport = cma_transport(id),
		.qpn = qp ? qp->qp_num : param->qp_num,
		.srq = qp ? !!qp->srq : !!param->srq,
		.psn = terms->rq_psn,
		.responder_resources = param->responder_resources == RDMA_MAX_RESP_RES
					       ? terms->responder_resources
					       : param->responder_resources,
		.initiator_depth = param->initiator_depth == RDMA_MAX_INIT_DEPTH
					   ? terms->initiator_depth
					   : param->initiator_depth,
		.flow_control = !!param->flow_control,
		.retry_count = min_u64(param->retry_count, MAX_RETRY_COUNT),
		.rnr_retry_count = min_u64(param->rnr_retry_count, MAX_RETRY_COUNT),
		.ece_vendor = id->local_ece.vendor_id,
		.ece_options = id->local_ece.options,
	};
	if (cma_is_datagram(id))
		return 0;
	if (require_range("responder_resources", message->responder_resources, 0, MAX_RD_ATOMIC) ||
	    require_range("initiator_depth", message->initiator_depth, 0, MAX_INITIATOR_DEPTH))
		return -EINVAL;
	message->initiator_depth = usable_depth(message->initiator_depth);
	return 0;
}

static void describe_route(const struct cma_id *id, struct cm_message *request)
{
	const struct rdma_addr *ends = &id->rdma.route.addr;
	struct cm_ip_header header;

	header.source_port = cma_parse_address(&ends->src_addr, &header.source);
	request->service =
		cm_service(id->rdma.ps, cma_parse_address(&ends->dst_addr, &header.destination));
	cm_ip_header_write(&header, request->private_data);

	/* Programs lower the MTU by writing to the record. */
	request->mtu = id->record.mtu;
	request->rate = id->record.rate;
	request->hop_limit = id->record.hop_limit;
	request->ack_timeout = id->record.packet_life_time + 1;
}

static int send_request(struct cma_id *id, const struct rdma_conn_param *param)
{
	struct cm_call call = { .type = CM_CALL_CONNECT, .path = id->path };
	struct cm_message *request = &call.message;
	struct cma_terms terms = {
		.rq_psn = random_u64() & PSN_MASK,
		.responder_resources = MAX_RD_ATOMIC,
		.initiator_depth = MAX_RD_ATOMIC,
	};
	int error = FIRST_ERROR(
		cma_require_state(id, CMA_ROUTE_RESOLVED,
				  "have just resolved its route, by rdma_resolve_route"),
		require(!ip_is_multicast(&id->path.remote),
			"%s is a multicast group, which can only be joined",
			IP_TEXT(&id->path.remote)),
		require(id->rdma.qp_type != IBV_QPT_XRC_RECV,
			"an XRC_RECV id only listens; one that connects must be XRC_SEND"),
		describe_qp(id, param, &terms, request));

	if (!error && param)
		error = add_private_data(request, cma_is_datagram(id) ? CM_SIDR_REQ : CM_REQ,
					 CM_IP_HEADER_BYTES, param->private_data,
					 param->private_data_len);
	if (error)
		return error;
	describe_route(id, request);
	error = cma_call_for(id, &call);
	if (error)
		return error;
	terms.responder_resources = request->responder_resources;
	terms.retry_count = request->retry_count;
	terms.ack_timeout = request->ack_timeout;
	id->terms = terms;
	id->state = CMA_CONNECTING;
	return 0;
}

int rdma_connect(struct rdma_cm_id *rdma, struct rdma_conn_param *param)
{
	ENTER(CALL_rdma_connect, as_minus_one);

	struct cma_id *id = to_cma_id(rdma);

	return cma_complete(id, with_cma_object(id, send_request(id, param)));
}

static int send_reply(struct cma_id *id, const struct rdma_conn_param *param)
{
	struct cm_call call = { .type = CM_CALL_ACCEPT };
	struct cm_message *reply = &call.message;
	int error =
		cma_require_state(id, CMA_REQUESTED,
				  "be the new id of a CONNECT_REQUEST event, and not yet accepted")
			?: describe_qp(id, param, &id->terms, reply);

	if (!error && param)
		error = add_private_data(reply, cma_is_datagram(id) ? CM_SIDR_REP : CM_REP, 0,
					 param->private_data, param->private_data_len);
	if (error)
		return error;
	reply->ack_timeout = ACK_DELAY_CODE;
	reply->ece_vendor = id->remote_ece.vendor_id;
	if (cma_is_datagram(id)) {
		reply->qkey = RDMA_UDP_QKEY;
		return cma_call_for(id, &call);
	}

	/* As in Linux, the QP's access flags follow the request and its depths follow the reply. */
	error = cma_move_qp(id, IBV_QPS_INIT);
	if (error)
		return error;
	id->terms.responder_resources = reply->responder_resources;
	id->terms.initiator_depth = reply->initiator_depth;
	error = FIRST_ERROR(cma_move_qp(id, IBV_QPS_RTR), cma_move_qp(id, IBV_QPS_RTS),
			    cma_call_for(id, &call));
	if (error)
		cma_move_qp(id, IBV_QPS_ERR);
	else
		id->state = CMA_PAIRED;
	return error;
}

int rdma_accept(struct rdma_cm_id *rdma, struct rdma_conn_param *param)
{
	ENTER(CALL_rdma_accept, as_minus_one);

	struct cma_id *id = to_cma_id(rdma);
	int error = with_cma_object(id, send_reply(id, param));

	if (error || !cma_is_datagram(id))
		return cma_complete(id, error);
	cma_drop_kept_event(id);
	return 0;
}

static int send_refusal(struct cma_id *id, enum cm_reason reason, const void *data, uint8_t bytes)
{
	struct cm_call call = { .type = CM_CALL_REJECT, .message.reason = reason };

	return add_private_data(&call.message, cma_is_datagram(id) ? CM_SIDR_REP : CM_REJ, 0, data,
				bytes)
		       ?: cma_call_for(id, &call);
}

int rdma_reject(struct rdma_cm_id *rdma, const void *data, uint8_t bytes)
{
	ENTER(CALL_rdma_reject, as_minus_one);

	struct cma_id *id = to_cma_id(rdma);

	return as_minus_one(with_cma_object(id, send_refusal(id, CM_REASON_CONSUMER, data, bytes)));
}

int rdma_reject_ece(struct rdma_cm_id *rdma, const void *data, uint8_t bytes)
{
	ENTER(CALL_rdma_reject_ece, as_minus_one);

	struct cma_id *id = to_cma_id(rdma);

	return as_minus_one(
		with_cma_object(id, send_refusal(id, CM_REASON_BAD_OPTION, data, bytes)));
}

int rdma_establish(struct rdma_cm_id *rdma)
{
	ENTER(CALL_rdma_establish, as_minus_one);

	struct cma_id *id = to_cma_id(rdma);

	return as_minus_one(
		rdma->qp ? refuse(-EINVAL, "the id has a QP, and so establishes by itself")
			 : with_cma_object(id, call_with(id, CM_CALL_ESTABLISH)));
}

int rdma_notify(struct rdma_cm_id *rdma, enum ibv_event_type event)
{
	ENTER(CALL_rdma_notify, as_minus_one);

	struct cma_id *id = to_cma_id(rdma);

	return as_minus_one(event == IBV_EVENT_COMM_EST
				    ? with_cma_object(id, call_with(id, CM_CALL_NOTIFY))
				    : refuse(-EINVAL, "the event is %s; it must be COMM_EST",
					     event_name(event)));
}

static int disconnect(struct cma_id *id)
{
	if (!id->rdma.verbs)
		return cma_refuse_state(id, "have a connection");
	return cma_move_qp(id, IBV_QPS_ERR) ?: call_with(id, CM_CALL_DISCONNECT);
}

/* A synchronous id would wait for ever where no event can follow. */
int rdma_disconnect(struct rdma_cm_id *rdma)
{
	ENTER(CALL_rdma_disconnect, as_minus_one);

	struct cma_id *id = to_cma_id(rdma);
	int error = with_cma_object(id, disconnect(id));

	if (!error && id->is_synchronous && (id->state != CMA_PAIRED || id->has_ended))
		return 0;
	return cma_complete(id, error);
}

/* A failure other than a shortage means that the peer has given up, or brings its own event. */
static int take_request(struct cma_event *event)
{
	const struct cm_message *request = &event->notice.message;
	struct cma_id *listener = event->owner;
	struct cma_id *id;
	int error = cma_id_create(listener->is_synchronous ? NULL : listener->rdma.channel,
				  listener->rdma.ps, listener->rdma.qp_type, &id);

	if (error) {
		cma_release_handle(event->device, event->notice.handle);
		return error_is_shortage(error) ? error : false;
	}
	error = cma_seat_add(id, event->device, event->notice.handle)
			?: call_with(id, CM_CALL_TAKE);
	if (error) {
		cma_id_destroy(id);
		return error_is_shortage(error) ? error : false;
	}
	id->state = CMA_REQUESTED;
	id->rdma.context = listener->rdma.context;
	cma_adopt_route(id, event->device, &event->notice);
	note_peer_terms(id, request);
	id->terms.rq_psn = random_u64() & PSN_MASK;
	id->terms.retry_count = request->retry_count;
	id->terms.ack_timeout = request->ack_timeout;

	event->rdma.event = RDMA_CM_EVENT_CONNECT_REQUEST;
	event->rdma.listen_id = &listener->rdma;
	event->rdma.id = &id->rdma;
	show_message(event, CM_IP_HEADER_BYTES);
	return true;
}

static void take_reply(struct cma_event *event)
{
	struct cma_id *id = event->owner;

	note_peer_terms(id, &event->notice.message);
	show_message(event, 0);
	id->state = CMA_PAIRED;
	event->rdma.event = RDMA_CM_EVENT_CONNECT_RESPONSE;
	if (!id->rdma.qp)
		return;

	int error = cma_move_qp(id, IBV_QPS_INIT)
			    ?: cma_move_qp(id, IBV_QPS_RTR)
			    ?: cma_move_qp(id, IBV_QPS_RTS) ?: call_with(id, CM_CALL_ESTABLISH);

	event->rdma.event = error ? RDMA_CM_EVENT_CONNECT_ERROR : RDMA_CM_EVENT_ESTABLISHED;
	event->rdma.status = error;
	if (error) {
		cma_move_qp(id, IBV_QPS_ERR);
		send_refusal(id, CM_REASON_CONSUMER, NULL, 0);
		id->has_ended = true;
	}
}

static void take_sidr_reply(struct cma_event *event)
{
	const struct cm_message *reply = &event->notice.message;
	struct rdma_ud_param *shown = &event->rdma.param.ud;

	show_message(event, 0);
	event->rdma.event = reply->reason ? RDMA_CM_EVENT_UNREACHABLE : RDMA_CM_EVENT_ESTABLISHED;
	event->rdma.status = reply->reason;
	if (reply->reason)
		return;
	shown->ah_attr = cma_ah_attr(event->owner);
	shown->qp_num = reply->qpn;
	shown->qkey = reply->qkey;
}

/* An id ends once. False if it has done so already. */
static bool end_with(struct cma_event *event, enum rdma_cm_event_type type, int status)
{
	bool is_news = !event->owner->has_ended;

	event->owner->has_ended = true;
	event->rdma.event = type;
	event->rdma.status = status;
	return is_news;
}

int cma_interpret_notice(struct cma_event *event)
{
	const struct cm_message *message = &event->notice.message;

	switch ((enum cm_event)event->notice.event) {
	case CM_EVENT_REQUEST:
		return take_request(event);
	case CM_EVENT_REPLY:
		take_reply(event);
		return true;
	case CM_EVENT_SIDR_REPLY:
		take_sidr_reply(event);
		return true;
	case CM_EVENT_REJECTED:
		show_message(event, 0);
		cma_move_qp(event->owner, IBV_QPS_ERR);
		return end_with(event, RDMA_CM_EVENT_REJECTED, message->reason);
	case CM_EVENT_TIMED_OUT:
		return end_with(event, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
	case CM_EVENT_ESTABLISHED:
		event->rdma.event = RDMA_CM_EVENT_ESTABLISHED;
		return true;
	case CM_EVENT_DISCONNECTED:
		return end_with(event, RDMA_CM_EVENT_DISCONNECTED, message->type ? 0 : -ETIMEDOUT);
	case CM_EVENT_TIME_WAIT_OVER:
		event->rdma.event = RDMA_CM_EVENT_TIMEWAIT_EXIT;
		return true;
	}
	return false;
}
