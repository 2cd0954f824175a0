/* Any MAD is refused, or gives a message that survives being written and read again. */

#include "fuzz.h"
#include "packet/cm_message.h"

static void check_ip_header(const uint8_t *bytes)
{
	struct cm_ip_header header;
	struct cm_ip_header again;
	uint8_t written[CM_IP_HEADER_BYTES];

	if (!cm_ip_header_parse(bytes, &header))
		return;
	cm_ip_header_write(&header, written);
	assert(cm_ip_header_parse(written, &again) && again.source_port == header.source_port);
}

static void check_message(const uint8_t *bytes, size_t length)
{
	struct cm_message message;
	struct cm_message again;
	uint8_t written[MAD_BYTES];

	if (!cm_message_parse(bytes, length, &message))
		return;
	assert(cm_private_bytes(message.type) > 0);
	assert(cm_private_bytes(message.type) <= sizeof(message.private_data));
	cm_message_write(&message, written);
	assert(cm_message_parse(written, sizeof(written), &again));
	assert(memcmp(&again, &message, sizeof(message)) == 0);
	check_ip_header(message.private_data);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
	uint8_t whole[MAD_BYTES] = { 0 };

	check_message(bytes, length);

	/* Few inputs have the one right length. */
	memcpy(whole, bytes, min_u64(length, sizeof(whole)));
	check_message(whole, sizeof(whole));
	return 0;
}
