// What every model shares: named properties, and death at any step.

// Variables, so that Spin's message has the name. A fault's run checks ONLY the one that it should violate.
hidden byte no_false_success = 1, tickets_stay_good = 2, close_breaks_nothing = 3, no_stray_write = 4;
hidden byte no_overwritten_read = 5, first_gets_all = 6;
hidden byte producer_never_waits = 7, newest_stays = 8, no_false_limit = 9;
hidden byte no_untold_work = 10, only_untold_ends = 11, successor_gets_rest = 12;
hidden byte taken_once = 13, no_torn_item = 14, producer_order = 15, put_order = 16, within_limit = 17;
hidden byte no_stranded_item = 18, no_held_place = 19;
#ifdef ONLY
#define CHECK(property, condition) assert(property != ONLY || (condition))
#else
#define CHECK(property, condition) assert(property == 0 || (condition))
#endif

// A poll is modelled as blocking until a look would find something new, and no sleep has a time limit. So
// every hang is a deadlock, which Spin reports as an invalid end state. That is the property no_hang.

#define BIT(n) (1 << (n))
#define HAS(set, n) (((set) & BIT(n)) != 0)

// A mortal process is `{ ... } unless { kill[me] ? _ ... }`. Being a rendezvous, a kill takes effect at once.
chan kill[4] = [0] of { bit };
byte dead;  // a set of processes

// A model in which only some states can lead straight to a hang says which, since that saves half the states.
#ifndef MAY_HANG
#define MAY_HANG true
#endif

// It spares process 2, whose waits must end. It may stop at any time, since one more death could hide a hang.
active proctype Killer() {
  do
  :: kill[0] ! 0
  :: kill[1] ! 0
  :: kill[3] ! 0
  :: atomic { MAY_HANG -> break }
  od
}
