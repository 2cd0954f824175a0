#include "device/slabs.h"

#include <semaphore.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/fd.h"
#include "base/log.h"
#include "base/remap.h"
#include "base/shared_file.h"
#include "base/thread.h"
#include "device/visit.h"

/* A slab has this much of the file to itself, so that mremap() can only grow it into zeros. */
#define STRETCH_BYTES (UINT64_C(1) << 38)
#define FILE_BYTES (UINT64_C(1) << 62)

/* All of a slab takes memory, so a larger region, which is likely to be sparse, gets none. */
#define REGION_MAX_BYTES (UINT64_C(4) << 30)

/* Each slab splits a mapping, perhaps for good, and Linux allows a process some 65,000. */
#define MAPPINGS_MAX 30000
#define SLABS_PER_CENSUS 1024

/* An inaccessible mapping up to this size is taken for the guard below a thread's stack. */
#define GUARD_MAX_BYTES (1 << 20)

/* A move uses no more than this of the stack, to either side of a frame. */
#define FRAMES_BYTES 16384

/* What the file may hold beyond twice its slabs, before that is looked for. */
#define LITTER_BYTES (1 << 20)
#define STAT_BLOCK_BYTES 512

#define LISTED_AT_ONCE 32

#define EVERYWHERE ((struct extent){ 0, UINT64_MAX })

/* It comes after every lock of a nic. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* For the engines. They lie where no region can. */
static sem_t parked;
static sem_t may_go_on;

static struct {
	struct list nics;
	int file; /* Zero until it is made. */
	int mappings_fd;
	int tasks_fd;
	struct stat identity;
	uint64_t made; /* The number of a slab is also that of its stretch. */
	uint64_t exposed; /* A copy that was passed over may yet write to the stretches up to this.
			   */
	uint32_t census_countdown;
	bool has_too_many_mappings;
	bool has_strays; /* Pages may still be shared whose slab has left the table. */
	bool is_spoilt; /* Private pages need the file, so none of it can be freed any more. */
	struct slab_table *table;
	uint32_t holds[SLABS_MAX];
} store;

/* What is done under the lock at one time. The peers' copies are stopped only once it must. */
struct move {
	struct extent pages; /* The whole ones of the region that it is for. */
	unsigned int parked_engines; /* If any, no other thread runs. */
	bool has_begun;
	int cancel_state;
};

static uint64_t number_of(const struct slab *slab)
{
	return slab->offset / STRETCH_BYTES;
}

static bool is_of_the_file(const struct mapping *mapping)
{
	return mapping->inode == store.identity.st_ino && mapping->device == store.identity.st_dev;
}

/* The program may have closed it, and have a file of its own by that number. */
static bool has_its_file(struct stat *file)
{
	return !fstat(store.file, file) && file->st_ino == store.identity.st_ino &&
	       file->st_dev == store.identity.st_dev;
}

/* Populating the table also shows that the kernel has that call, which remap_unshare() needs. */
static int map_table(int file)
{
	struct slab_table *table =
		fstat(file, &store.identity) ? NULL : shared_file_map(file, 0, sizeof(*table));

	if (!table)
		return -errno;
	if (!mappings_populate(table, sizeof(*table), true)) {
		munmap(table, sizeof(*table));
		return -ENOSYS;
	}
	store.table = table;
	return 0;
}

static int create_store(void)
{
	int file = shared_file_create("uroce-fast-memory", FILE_BYTES);
	int mappings_fd = file < 0 ? file : mappings_open();
	int tasks_fd = mappings_fd < 0 ? mappings_fd : thread_open_tasks();
	int error = tasks_fd < 0 ? tasks_fd : map_table(file);

	if (error) {
		fd_close(tasks_fd);
		fd_close(mappings_fd);
		fd_close(file);
		return error;
	}
	store.file = file;
	store.mappings_fd = mappings_fd;
	store.tasks_fd = tasks_fd;
	store.census_countdown = SLABS_PER_CENSUS;
	list_init(&store.nics);
	sem_init(&parked, 0, 0);
	sem_init(&may_go_on, 0, 0);
	return 0;
}

int slabs_enrol(struct nic *nic)
{
	pthread_mutex_lock(&lock);

	int error = store.file ? 0 : create_store();

	if (!error) {
		list_append(&store.nics, &nic->slabs_node);
		nic->self->root->moves = 2;
	}
	pthread_mutex_unlock(&lock);
	if (error)
		log_error("--fast-memory has no effect: %s",
			  error == -ENOSYS  ? "it needs Linux 5.14"
			  : error == -EFBIG ? "it needs `ulimit -f unlimited`"
					    : strerror(-error));
	return error ?: store.file;
}

void slabs_withdraw(struct nic *nic)
{
	if (!nic->self->root->moves)
		return;
	pthread_mutex_lock(&lock);
	list_remove(&nic->slabs_node);
	pthread_mutex_unlock(&lock);
}

static void halt_copies(struct move *move)
{
	if (move->has_begun)
		return;
	move->has_begun = true;
	list_for_each(struct nic, nic, &store.nics, slabs_node) {
		nic->self->root->moves++;
		if (visit_outwait(nic, USES_ANYTHING))
			store.exposed = store.made;
	}
}

/* Before Linux 6.11 that takes a descriptor, and the one that is kept serves only as a spare. */
static int list_mappings(struct extent range, struct mapping *list, unsigned int room)
{
	int count = mappings_list(store.mappings_fd, range, list, room);

	if (count != -EMFILE || store.mappings_fd < 0)
		return count;
	fd_close(store.mappings_fd);
	count = mappings_list(-1, range, list, room);
	store.mappings_fd = mappings_open();
	return count;
}

/* Calls @take for each mapping that overlaps @range, and stops at the first error. */
static int for_each_mapping(struct extent range,
			    int (*take)(const struct mapping *mapping, void *data), void *data)
{
	struct mapping list[LISTED_AT_ONCE];
	int count = LISTED_AT_ONCE;
	int error = 0;

	while (!error && count == LISTED_AT_ONCE && !extent_is_empty(range)) {
		count = list_mappings(range, list, LISTED_AT_ONCE);
		for (int i = 0; !error && i < count; range.start = list[i++].extent.end)
			error = take(&list[i], data);
	}
	return count < 0 ? count : error;
}

static bool is_stack(const struct mapping *mapping)
{
	struct extent extent = mapping->extent;
	uintptr_t frame = (uintptr_t)__builtin_frame_address(0);
	struct mapping below;

	if (extents_overlap(extent, extent_of(frame - FRAMES_BYTES, 2 * FRAMES_BYTES)) ||
	    extent_holds(extent, getauxval(AT_RANDOM)))
		return true;
	return list_mappings((struct extent){ extent.start - 1, extent.start }, &below, 1) > 0 &&
	       below.protection == PROT_NONE && !below.inode &&
	       extent_bytes(below.extent) <= GUARD_MAX_BYTES;
}

/* A move writes to errno. Not all of its mapping is left out: the first buffers often join that. */
static bool is_in_use(const struct mapping *mapping, struct extent part)
{
	return extent_holds(part, (uintptr_t)&errno) || is_stack(mapping);
}

/* Not so the table, or a mapping that is made for copying: those begin with a stretch. */
static bool is_moved(const struct mapping *mapping)
{
	return mapping->is_shared && is_of_the_file(mapping) && mapping->offset % STRETCH_BYTES;
}

/* How much of a slab has been found. */
struct search {
	const struct slab *slab;
	uint64_t bytes;
};

static int count_in_place(const struct mapping *mapping, void *data)
{
	struct search *search = data;
	const struct slab *slab = search->slab;

	if (is_moved(mapping) &&
	    mapping->extent.start - mapping->offset == slab->extent.start - slab->offset)
		search->bytes += extent_bytes(mapping->extent);
	return 0;
}

/* Whether the program has left all of it mapped where it was, and has not made it longer. */
static bool is_in_place(const struct slab *slab)
{
	struct extent and_beyond = { slab->extent.start, slab->extent.end + 1 };
	struct search search = { slab, 0 };

	return !for_each_mapping(and_beyond, count_in_place, &search) &&
	       search.bytes == extent_bytes(slab->extent);
}

/* The slab in the table with the least number from @number on, or NULL. */
static const struct slab *slab_from(uint64_t number)
{
	const struct slab *found = NULL;

	for (unsigned int i = 0; i < store.table->count; i++) {
		const struct slab *slab = &store.table->slabs[i];

		if (number_of(slab) >= number && (!found || slab->offset < found->offset))
			found = slab;
	}
	return found;
}

static int take_back(const struct mapping *mapping, void *data)
{
	const struct move *move = data;

	if (!is_moved(mapping))
		return 0;
	if (move->parked_engines && !is_in_use(mapping, mapping->extent) &&
	    !remap_restore(mapping, store.file))
		return 0;

	int error = remap_unshare(mapping, store.file);

	store.is_spoilt |= error == -ENOTRECOVERABLE;
	return error;
}

static int take_back_stray(const struct mapping *mapping, void *move)
{
	uint64_t number = mapping->offset / STRETCH_BYTES;

	if (!is_moved(mapping))
		return 0;

	const struct slab *slab = slab_from(number);

	return slab && number_of(slab) == number ? 0 : take_back(mapping, move);
}

static void discard(uint64_t first, uint64_t end)
{
	if (first < end && !store.is_spoilt)
		remap_discard(store.file, first * STRETCH_BYTES, (end - first) * STRETCH_BYTES);
}

/* There are no strays. */
static void discard_between_slabs(void)
{
	uint64_t number = 1;

	for (const struct slab *slab; (slab = slab_from(number)); number = number_of(slab) + 1)
		discard(number, number_of(slab));
	discard(number, store.made + 1);
}

/* A private mapping fills the file again, whenever the program discards pages and uses them. */
static bool is_littered(const struct stat *file)
{
	uint64_t bytes = 0;

	for (unsigned int i = 0; i < store.table->count; i++)
		bytes += extent_bytes(store.table->slabs[i].extent);
	return (uint64_t)file->st_blocks * STAT_BLOCK_BYTES > 2 * bytes + LITTER_BYTES;
}

/* For one that is not in the table. The program may have moved parts of it with mremap(). */
static void dissolve(struct move *move, const struct slab *slab)
{
	if (is_in_place(slab) && !for_each_mapping(slab->extent, take_back, move))
		discard(number_of(slab), number_of(slab) + 1);
	else
		store.has_strays = true;
}

static struct slab remove_slab(unsigned int index)
{
	struct slab_table *table = store.table;
	struct slab slab = table->slabs[index];
	size_t later = --table->count - index;

	memmove(&table->slabs[index], &table->slabs[index + 1], later * sizeof(slab));
	memmove(&store.holds[index], &store.holds[index + 1], later * sizeof(*store.holds));
	return slab;
}

/* Removes the slabs that nothing holds. What cannot move back now is tried again next time. */
static void sweep(struct move *move)
{
	bool had_strays = store.has_strays;
	struct stat file;
	int error = has_its_file(&file) ? 0 : -EBADF;

	for (unsigned int index = store.table->count; index--;) {
		if (store.holds[index])
			continue;
		halt_copies(move);

		struct slab slab = remove_slab(index);

		if (error)
			store.has_strays = true;
		else
			dissolve(move, &slab);
	}
	if (!error && store.has_strays) {
		halt_copies(move);
		error = for_each_mapping(EVERYWHERE, take_back_stray, move);
	}
	if (!error && (store.has_strays || (has_its_file(&file) && is_littered(&file)))) {
		store.has_strays = false;
		discard_between_slabs();
	}
	if (store.has_strays && !had_strays)
		log_error(
			"--fast-memory cannot move pages back: %s; a forked child would lack them",
			strerror(-error));
}

static int count_mapping(const struct mapping *mapping, void *count)
{
	return ++*(unsigned int *)count > MAPPINGS_MAX ? -ENOMEM : 0;
}

/* A write beyond the limit on the size of files would kill the program. */
static bool has_stretch(void)
{
	return store.made + 1 < FILE_BYTES / STRETCH_BYTES && file_size_limit() >= FILE_BYTES &&
	       !store.is_spoilt;
}

static bool has_room(void)
{
	if (!--store.census_countdown) {
		store.census_countdown = SLABS_PER_CENSUS;
		store.has_too_many_mappings =
			for_each_mapping(EVERYWHERE, count_mapping, &(unsigned int){ 0 });
	}
	return !store.has_too_many_mappings && store.table->count < SLABS_MAX && has_stretch();
}

/* Memory that has been a slab may be a private mapping of the file, or of an ancestor's. */
static bool has_been_a_slab(const struct mapping *mapping)
{
	return mapping->device == store.identity.st_dev && mapping->offset >= STRETCH_BYTES;
}

static int can_share(const struct mapping *mapping, void *data)
{
	const struct move *move = data;

	return mapping->protection == (PROT_READ | PROT_WRITE) && !mapping->is_shared &&
	       (!mapping->inode || has_been_a_slab(mapping)) &&
	       !is_in_use(mapping, extent_meet(mapping->extent, move->pages));
}

/* Moves the region's part of @mapping onto a new stretch. */
static int make_slab(struct move *move, const struct mapping *mapping, struct slab *slab)
{
	halt_copies(move);
	*slab = (struct slab){ extent_meet(mapping->extent, move->pages),
			       ++store.made * STRETCH_BYTES + SLAB_LEAD_BYTES };
	return remap_share(slab->extent, store.file, slab->offset, move->parked_engines);
}

static void add_slab(struct slab slab)
{
	struct slab_table *table = store.table;
	unsigned int index = table->count++;

	for (; index && table->slabs[index - 1].extent.start > slab.extent.start; index--) {
		table->slabs[index] = table->slabs[index - 1];
		store.holds[index] = store.holds[index - 1];
	}
	table->slabs[index] = slab;
	store.holds[index] = 1;
}

static int share_part(const struct mapping *mapping, void *move)
{
	struct slab slab;

	if (can_share(mapping, move) && has_room() && !make_slab(move, mapping, &slab))
		add_slab(slab);
	return 0;
}

static int was_moved(const struct mapping *mapping, void *move)
{
	return is_of_the_file(mapping) && can_share(mapping, move);
}

/*
 * Takes a private mapping of the file through a stretch that no peer knows. That makes it anonymous
 * if the caller is alone. In any case a late copy cannot show in pages that the program discards.
 */
static int renew_part(const struct mapping *mapping, void *data)
{
	struct move *move = data;
	struct slab slab;

	if ((move->parked_engines || mapping->offset / STRETCH_BYTES <= store.exposed) &&
	    was_moved(mapping, move) && has_stretch() && !make_slab(move, mapping, &slab))
		dissolve(move, &slab);
	return 0;
}

static void park(struct timer *timer)
{
	sem_post(&parked);
	TEMP_FAILURE_RETRY(sem_wait(&may_go_on));
}

/*
 * If the caller is the program's only thread. It lets go of the lock meanwhile, since an engine may
 * want it first. Nothing else can.
 */
static void park_engines(struct move *move)
{
	unsigned int engines = 0;

	list_for_each(struct nic, nic, &store.nics, slabs_node)
		engines++;
	if (!thread_is_alone(store.tasks_fd) || engines != thread_engine_count())
		return;
	pthread_mutex_unlock(&lock);
	list_for_each(struct nic, nic, &store.nics, slabs_node) {
		struct timer timer = { .expire = park };

		timer_expire_by(&nic->timers, &timer, 1);
		TEMP_FAILURE_RETRY(sem_wait(&parked));
	}
	pthread_mutex_lock(&lock);
	move->parked_engines = engines;
}

/* Takes the lock. */
static struct move begin_move(struct extent region)
{
	uint64_t page_bytes = getpagesize();
	struct move move = { .pages = { align_up(region.start, page_bytes),
					region.end & -page_bytes } };

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &move.cancel_state);
	pthread_mutex_lock(&lock);
	return move;
}

/* Leaves the lock held. */
static void end_move(struct move *move)
{
	if (move->has_begun) {
		list_for_each(struct nic, nic, &store.nics, slabs_node)
			nic->self->root->moves = nic->self->root->moves + 1 ?: 2;
	}
	while (move->parked_engines--)
		sem_post(&may_go_on);
	pthread_setcancelstate(move->cancel_state, NULL);
}

/* Only a region that has all of a slab holds it, so that no unregistered page stays moved. */
static bool covers(struct extent region, const struct slab *slab)
{
	return region.start <= slab->extent.start && slab->extent.end <= region.end;
}

void slabs_lodge(struct nic *nic, struct lodging *lodging, struct extent extent)
{
	if (!nic->self->root->moves)
		return;

	struct move move = begin_move(extent);
	bool has_work = extent_bytes(extent) <= REGION_MAX_BYTES &&
			has_its_file(&(struct stat){ 0 }) &&
			for_each_mapping(move.pages, can_share, &move) > 0;

	if (has_work)
		park_engines(&move);
	for (unsigned int i = 0; i < store.table->count; i++) {
		const struct slab *slab = &store.table->slabs[i];

		/*
		 * One whose memory has been replaced would catch what is meant for
		 * the new region.
		 */
		if (extents_overlap(slab->extent, extent))
			store.holds[i] =
				is_in_place(slab) ? store.holds[i] + covers(extent, slab) : 0;
	}
	sweep(&move);
	if (has_work)
		for_each_mapping(move.pages, share_part, &move);
	*lodging = (struct lodging){ extent, store.made };
	end_move(&move);
	pthread_mutex_unlock(&lock);
}

void slabs_release(struct lodging *lodging, bool holds_no_lock)
{
	bool frees_one = false;

	if (extent_is_empty(lodging->extent))
		return;

	struct move move = begin_move(lodging->extent);
	bool has_file = has_its_file(&(struct stat){ 0 });

	for (unsigned int i = 0; i < store.table->count; i++) {
		const struct slab *slab = &store.table->slabs[i];

		if (covers(lodging->extent, slab) && number_of(slab) <= lodging->newest)
			frees_one |= !--store.holds[i];
	}
	if (holds_no_lock && has_file &&
	    (frees_one || for_each_mapping(move.pages, was_moved, &move) > 0))
		park_engines(&move);
	sweep(&move);
	if (has_file)
		for_each_mapping(move.pages, renew_part, &move);
	end_move(&move);
	pthread_mutex_unlock(&lock);
	*lodging = (struct lodging){ 0 };
}

/* Leaves the lock held. */
static void remove_all(void)
{
	struct move move = begin_move((struct extent){ 0 });

	if (store.file) {
		memset(store.holds, 0, sizeof(store.holds));
		sweep(&move);
	}
	end_move(&move);
}

void slabs_before_fork(void)
{
	remove_all();
}

void slabs_after_fork_in_parent(void)
{
	pthread_mutex_unlock(&lock);
}

void slabs_after_fork_in_child(void)
{
	memset(&store, 0, sizeof(store));
	pthread_mutex_unlock(&lock);
}

bool slabs_evacuate(void)
{
	remove_all();

	bool is_done = !store.has_strays;

	pthread_mutex_unlock(&lock);
	return is_done;
}
