/*
 * The socket between a process and its agent. The process asks, and the agent answers with the
 * same structure. Its name is abstract, so a network namespace is a host and no file is left
 * behind.
 */
#pragma once

#include <netinet/in.h>
#include <stdint.h>
#include <sys/types.h>

/* Each is given with its arguments, then its results. */
enum mail_type {
	MAIL_JOIN = 1, /* The member_fd descriptors. Gives process, and the directory. */
	MAIL_PEER, /* process. Gives its first PEER_FDS descriptors. */
	MAIL_IS_HALTED, /* process. Gives number: 1 if all its threads are stopped or dead. */
	MAIL_WAKE, /* process. */
	MAIL_LEASE, /* Gives number: a block of QP numbers. */
	MAIL_CHANNEL_ADD, /* An eventfd. Gives handle. */
	MAIL_CHANNEL_REMOVE, /* handle. */
	MAIL_CHANNEL_GET, /* process, handle. Gives the eventfd. */
	MAIL_GROUP_JOIN, /* group, and a QP's number. */
	MAIL_GROUP_LEAVE, /* The same. */
};

enum member_fd {
	MEMBER_SEGMENT,
	MEMBER_DOORBELL,
	MEMBER_MEMORY,
	MEMBER_TASKS, /* Its /proc/self/task, which only the agent needs. */
	MEMBER_FDS,
	PEER_FDS = MEMBER_TASKS,
};

/* It may only grow. A longer body is accepted if what this version does not know is zero. */
struct mail_body {
	uint32_t type;
	int32_t error; /* In an answer: zero or a negative errno. */
	uint32_t process;
	uint32_t number;
	uint64_t handle;
	struct in6_addr group;
};

struct mail {
	struct mail_body body;
	unsigned int fd_count;
	int fds[MEMBER_FDS];
};

/* These return an adopted descriptor or a negative errno. Whoever binds the name is the agent. */
int mailbox_listen(const char *fabric);
int mailbox_connect(const char *fabric);

/* -EACCES unless the other end is this user's. @pid is zero if it is in an unseen namespace. */
int mailbox_check_user(int socket, pid_t *pid);

/* Returns 0, or a negative errno: -EPIPE if the other end has gone. */
int mail_send(int socket, const struct mail *mail);

/*
 * The same. On success the caller owns the descriptors, which are adopted. A mail that cannot be
 * used gives -EINVAL, -EOPNOTSUPP, or -EMFILE if its descriptors did not fit this process.
 */
int mail_receive(int socket, struct mail *mail);

/* Closes the descriptors of a mail that was received. */
void mail_close(struct mail *mail);
