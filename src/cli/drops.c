#include "cli/drops.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "carrier/directory.h"
#include "carrier/mailbox.h"

static int add_counters(const struct settings *settings, uint64_t totals[DROP_REASONS])
{
	struct mail mail = { .body.type = MAIL_DIRECTORY };
	uint64_t counters[DROP_REASONS] = { 0 };
	int socket = mailbox_connect(settings);
	pid_t agent;

	if (socket < 0)
		return socket;

	int error = mailbox_check_user(socket, &agent) ?: mail_send(socket, &mail);

	if (!error)
		error = mail_receive(socket, &mail) ?: mail.body.error;
	if (!error &&
	    pread(mail.fds[0], counters, sizeof(counters), offsetof(struct directory, drops)) < 0)
		error = -errno;
	for (int reason = 0; reason < DROP_REASONS; reason++)
		totals[reason] += counters[reason];
	mail_close(&mail);
	fd_close(socket);
	return error;
}

int drops_print(const struct settings *settings)
{
	struct settings device = *settings;
	uint64_t totals[DROP_REASONS] = { 0 };
	int error = 0;

	for (; !error && device.device < settings_device_count(settings); device.device++)
		error = add_counters(&device, totals);
	if (error == -ECONNREFUSED)
		log_error("no process has the device open; give the same --fabric and --address as "
			  "to `uroce run`");
	else if (error)
		log_error("cannot ask the agent: %s", strerror(-error));
	for (int reason = DROP_NONE + 1; !error && reason < DROP_REASONS; reason++)
		printf("%s %" PRIu64 "\n", drop_name(reason), totals[reason]);
	return error;
}
