#include "packet/stretch.h"

#include <string.h>

#include "packet/bytes.h"
#include "packet/icrc.h"

#define OVERHEAD_BYTES (BTH_BYTES + ICRC_BYTES)

/*
 * Each packet's head is made while the one before is counted. The processor stalls when it loads
 * as a whole what it has only just stored in pieces.
 */
struct heads {
	uint32_t model_psn;
	unsigned int crc_bits;
	struct icrc_head of[2];
};

bool stretch_can_follow(const struct packet *packet)
{
	return (packet_traits(packet->opcode) & ~(IS_SEND | IS_WRITE | IS_RESPONSE)) ==
		       HAS_PAYLOAD &&
	       !packet->wants_ack && packet->payload_bytes &&
	       packet->payload_bytes % WIDE_CRC_BLOCK_BYTES == 0 && wide_crc_is_available();
}

static void prepare_head(struct heads *heads, const struct stretch *stretch, uint32_t index)
{
	icrc_renumber_head(&heads->of[index % 2], stretch->envelope, stretch->ip_id + index,
			   heads->model_psn + index);
}

static void begin(struct heads *heads, const struct stretch *stretch)
{
	heads->model_psn = load_be(stretch->model + BTH_PSN_BYTE, PSN_BYTES);
	heads->crc_bits = wide_crc_bits();
	icrc_write_head(&heads->of[0], stretch->envelope, stretch->ip_id, stretch->model,
			stretch->packet_bytes, BTH_BYTES);
	heads->of[1] = heads->of[0];
	prepare_head(heads, stretch, 1);
}

/* The ICRC of the packet that comes @index after the model. */
static uint32_t copy_and_count(struct heads *heads, const struct stretch *stretch, uint32_t index,
			       uint8_t *to, const uint8_t *from)
{
	prepare_head(heads, stretch, index + 1);
	return ~wide_crc_by(heads->crc_bits, heads->of[index % 2].bytes, from,
			    (stretch->packet_bytes - OVERHEAD_BYTES) / WIDE_CRC_BLOCK_BYTES, to);
}

void stretch_write(const struct stretch *stretch, const uint8_t *payloads)
{
	uint32_t length = stretch->packet_bytes;
	struct heads heads;

	begin(&heads, stretch);
	for (uint32_t i = 1; i <= stretch->count; i++, payloads += length - OVERHEAD_BYTES) {
		uint8_t *bytes = stretch->model + (size_t)i * length;

		memcpy(bytes, stretch->model, BTH_PSN_BYTE);
		store_be(bytes + BTH_PSN_BYTE, PSN_BYTES, heads.model_psn + i);
		icrc_store(bytes, length,
			   copy_and_count(&heads, stretch, i, bytes + BTH_BYTES, payloads));
	}
}

uint32_t stretch_read(const struct stretch *stretch, uint8_t *payloads)
{
	uint32_t length = stretch->packet_bytes;
	struct heads heads;

	begin(&heads, stretch);
	for (uint32_t i = 1; i <= stretch->count; i++, payloads += length - OVERHEAD_BYTES) {
		const uint8_t *bytes = stretch->model + (size_t)i * length;

		if (memcmp(bytes, stretch->model, BTH_PSN_BYTE) != 0 ||
		    psn_diff(load_be(bytes + BTH_PSN_BYTE, PSN_BYTES), heads.model_psn + i) ||
		    !icrc_fits(stretch->envelope, bytes, length,
			       copy_and_count(&heads, stretch, i, payloads, bytes + BTH_BYTES)))
			return i - 1;
	}
	return stretch->count;
}
