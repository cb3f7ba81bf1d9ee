// One timer that looks after all the sleeping calls of an event loop.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <string>
#include <utility>

#include "lib/rpc/server/event_loop.h"

namespace qs::internal {

class Call;

// No event says that a token has been revoked, so five times a second this wakes the calls that
// are no longer welcome. Only the loop's thread may use it.
class Sweeper {
  // Calls with the same token and database are all welcome, or none is. So a sweep checks one.
  using Groups = std::map<std::pair<std::string, std::string>, std::list<Call*>>;
  using Chores = std::list<std::function<void()>>;

 public:
  // While this exists, sweeps check the call.
  class Member {
   public:
    Member(Sweeper& sweeper, Call& call);
    Member(const Member&) = delete;
    Member& operator=(const Member&) = delete;
    ~Member();

   private:
    Sweeper& sweeper_;
    Groups::iterator group_;
    std::list<Call*>::iterator place_;
  };

  // While this exists, sweeps run `chore`. Each runs only a few, in turn, so the cost does not grow
  // with their number.
  class Chore {
   public:
    Chore(Sweeper& sweeper, std::function<void()> chore);
    Chore(const Chore&) = delete;
    Chore& operator=(const Chore&) = delete;
    ~Chore() { sweeper_.chores_.erase(place_); }

   private:
    Sweeper& sweeper_;
    const Chores::iterator place_;
  };

  explicit Sweeper(EventLoop& loop) : loop_(loop) {}

 private:
  void Schedule();
  void Sweep();

  EventLoop& loop_;
  Groups groups_;
  Chores chores_;
  bool scheduled_ = false;
};

}  // namespace qs::internal
