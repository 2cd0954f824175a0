/*
 * Hands out 24-bit numbers and finds the object that has one. A freed number is used again as late
 * as is cheap, so that a stale one seldom names a new object.
 *
 * The caller serialises changes. table_find() needs no lock.
 */
#pragma once

#include "base/atomic.h"
#include "base/util.h"

#define TABLE_PAGE_CELLS 4096
#define TABLE_PAGES 4096

struct table_cell {
	_Atomic(void *) object;
	_Atomic uint32_t tag; /* Tells the object's lives apart. Zero matches nothing. */
	uint32_t next_free;
};

/* All zero is a table with no numbers to give. */
struct table {
	uint32_t fresh; /* Numbers from here up to fresh_end were never used. */
	uint32_t fresh_end;
	uint32_t free_first;
	uint32_t free_last;
	uint32_t free_count;
	_Atomic(struct table_cell *) pages[TABLE_PAGES];
};

/* Gives the table @count more numbers. It must have run out of those that it had. */
void table_supply(struct table *table, uint32_t first, uint32_t count);

/* Returns a number for @object, -ENOSPC if the table needs a supply, or -ENOMEM. */
int table_insert(struct table *table, void *object);

void table_remove(struct table *table, uint32_t number);
void table_destroy(struct table *table);

/* NULL if no number near this one was ever given. */
static inline struct table_cell *table_cell(struct table *table, uint32_t number)
{
	struct table_cell *page = load_acquire(&table->pages[number / TABLE_PAGE_CELLS]);

	return page ? &page[number % TABLE_PAGE_CELLS] : NULL;
}

static inline void *table_find(struct table *table, uint32_t number, uint32_t tag)
{
	struct table_cell *cell = table_cell(table, number);

	return cell && load_acquire(&cell->tag) == tag ? load_relaxed(&cell->object) : NULL;
}
