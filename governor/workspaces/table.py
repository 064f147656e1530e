"""The workspaces that there are, and which of them a process belongs to."""

import os
from collections import Counter
from collections.abc import Callable, Iterable

from governor.core.job import Job
from governor.core.settings import Settings
from governor.core.workspace import Agent, Budget, Kind, Place, Workspace, user_id, whose
from governor.jobs.registry import Observer
from governor.linux import proc
from governor.workspaces import environments, terminals
from governor.workspaces.commands import Commands

FRESH_S = 2.0  # an orphan of this age was started by a program that is still there
LEAST_LIKENESS = 0.5  # the share of its variables that a shell passes on unchanged
NO_LEADER = -1
CHANGING = (b"PWD=", b"OLDPWD=", b"SHLVL=", b"_=")


class Workspaces(Observer):
    def __init__(self, commands: Commands) -> None:
        self.commands = commands
        self.by_id: dict[str, Workspace] = {}
        self.by_leader: dict[tuple[int, int], Workspace] = {}  # by uid and pid
        self.jobs: dict[int, Job] = {}  # by pid
        self.next_number = 1
        self.settings, self.total_memory = Settings(), 0
        self.after_change: Callable[[], None] = lambda: None

    def changed(self, job: Job) -> None:
        self.jobs[job.pid] = job
        for each in job.workspaces:  # one may have been tidied away while the job was being moved
            self.by_id.setdefault(each.id, each)

    def ended(self, job: Job) -> None:
        self.jobs.pop(job.pid, None)
        self.after_change()

    # Questions

    def of(self, place: Place) -> tuple[Workspace, ...]:
        return tuple(self.by_id[each] for each in place.within if each in self.by_id)

    def lineage(self, workspace: Workspace) -> tuple[str, ...]:
        outer = self.by_id.get(workspace.outer)
        return (workspace.id, *(self.lineage(outer) if outer else ()))

    def _allowance(self, per: str, uid: int, groups: list[int]) -> Budget:
        return self.settings.budget(per, uid, groups, self.total_memory)

    def most_for(self, uid: int, groups: list[int]) -> Budget:
        """Return the most that the config lets one of a user's jobs ask for."""
        return self._allowance("user", uid, groups).within(
            self._allowance("workspace", uid, groups)
        )

    def has_ended(self, workspace: Workspace) -> bool:
        """Whether its shell has. We cannot say that of a session whose leader we never saw."""
        has_shell = workspace.kind in (Kind.TERMINAL, Kind.SHELL)
        return has_shell and not proc.find(workspace.leader, workspace.start)

    def is_left_over(self, place: Place) -> bool:
        if place.agent and not proc.find(place.agent.pid, place.agent.start):
            return True
        return any(map(self.has_ended, self.of(place)[:1]))

    def known(self, processes: Iterable[proc.Process], uid: int) -> Place | None:
        """Return the place of the first of these that is in a command or leads a job."""
        for each in processes:
            command, job = self.commands.by_pid.get(each.pid), self.jobs.get(each.pid)
            if command and command.uid == uid and command.processes[each.pid].start == each.start:
                return command.place
            if job and (job.uid, job.start) == (uid, each.start):
                return job.place
        return None

    # Opening and closing

    def add(self, workspace: Workspace) -> None:
        self._enter(workspace)
        if workspace.kind is not Kind.USER:
            user = self._user(workspace.uid)
            workspace.outer = workspace.outer or user.id

    def set_budget(self, workspace: Workspace, asked: Budget) -> None:
        workspace.asked = asked
        allowed = self._allowance(whose(workspace.id), workspace.uid, workspace.groups)
        workspace.budget = asked.within(workspace.imposed).within(allowed)
        self.after_change()

    def configure(self, settings: Settings, total_memory: int) -> None:
        self.settings, self.total_memory = settings, total_memory
        for workspace in self.by_id.values():
            self.set_budget(workspace, workspace.asked)

    def open(self, kind: Kind, leader: int, who: proc.Credentials, outer: str = "") -> Workspace:
        """Return the workspace with this leader. A batch queue has none."""
        process = proc.find(leader) if leader else None
        known = self.by_leader.get((who.effective, leader))
        if known and (process is None or process.start == known.start):
            if kind is Kind.BATCH and known.groups != who.groups:  # it lasts until a reboot
                known.groups = who.groups
                self.add(known)
            if kind is Kind.SHELL:  # it may have led a terminal or a session before it joined us
                known.kind = kind
            return known
        workspace = Workspace(
            id=f"w{self.next_number}",
            uid=who.effective,
            groups=who.groups,
            kind=kind,
            leader=leader,
            start=process.start if process else 0,
            outer=outer if self._may_nest_in(outer) else "",
            directory=proc.working_directory(leader),
        )
        self.next_number += 1
        self.add(workspace)
        return workspace

    def _enter(self, workspace: Workspace) -> None:
        self.by_id[workspace.id] = self.by_leader[workspace.uid, workspace.leader] = workspace
        self.set_budget(workspace, workspace.asked)

    def _user(self, uid: int) -> Workspace:
        """It has the groups of all their workspaces, since an old terminal may lack a new group."""
        id_ = user_id(uid)
        user = self.by_id.get(id_) or Workspace(id=id_, uid=uid, kind=Kind.USER, leader=NO_LEADER)
        theirs = (each for each in self.by_id.values() if each.uid == uid and each is not user)
        user.groups = sorted({group for each in theirs for group in each.groups})
        self._enter(user)
        return user

    def _may_nest_in(self, outer: str) -> bool:
        return outer in self.by_id and len(self.lineage(self.by_id[outer])) < proc.MAX_DEPTH

    def tidy(self, also_used: Iterable[Place]) -> None:
        """Forget those that have nothing left. A user and a batch queue stay."""
        places = (each.place for each in (*self.commands, *self.jobs.values()))
        used = Counter(id_ for place in (*places, *also_used) for id_ in place.within)
        for each in reversed(list(self.by_id.values())):  # inner ones first
            stays = each.kind in (Kind.BATCH, Kind.USER)
            if used[each.id] or stays or proc.find(each.leader, each.start):
                used[each.outer] += 1
            else:
                del self.by_id[each.id]
                if self.by_leader.get((each.uid, each.leader)) is each:
                    del self.by_leader[each.uid, each.leader]

    # Placing a process

    def batch_place(self, who: proc.Credentials) -> Place:
        return Place(self.lineage(self.open(Kind.BATCH, 0, who)))

    def place(
        self,
        process: proc.Process,
        who: proc.Credentials,
        ancestors: list[proc.Process],
        inherited: Place | None = None,
    ) -> Place:
        """Return the place of a new command or job. The caller may know what it inherits."""
        own = self.known([process], who.effective)
        if own and self.of(own):
            return own
        inherited = inherited or self._passed_on(ancestors, who.effective)
        workspace = self._around(process, who, ancestors, inherited)
        if inherited and inherited.workspace == workspace.id:
            return inherited
        is_orphan = workspace.leader not in (each.pid for each in (process, *ancestors))
        agent = self._agent_in(workspace, process) if is_orphan else None
        return Place(self.lineage(workspace), agent)

    def _passed_on(self, ancestors: list[proc.Process], uid: int) -> Place | None:
        for each in ancestors:
            if place := self.known([each], uid):
                command = self.commands.by_pid.get(each.pid)
                return command.passed_on() if command else place
        return None

    def _around(
        self,
        process: proc.Process,
        who: proc.Credentials,
        ancestors: list[proc.Process],
        inherited: Place | None,
    ) -> Workspace:
        uid = who.effective
        for each in ancestors:
            led, job = self.by_leader.get((uid, each.pid)), self.jobs.get(each.pid)
            if led and led.kind is Kind.SHELL and led.start == each.start:
                return led
            if job and job.batch and job.uid == uid:
                return self.open(Kind.BATCH, 0, who)
        marked = self._marked(process, uid)
        if session := terminals.session_of(process, ancestors):
            terminal = self.open(Kind.TERMINAL, session, who, marked.id if marked else "")
            return marked if marked and terminal.id in self.lineage(marked) else terminal
        return (
            self.by_id.get(inherited.workspace if inherited else "")
            or marked
            or self.by_leader.get((uid, process.session))
            or self._most_like(process, uid, ancestors)
            or self.open(Kind.SESSION, process.session, who)
        )

    def _marked(self, process: proc.Process, uid: int) -> Workspace | None:
        mark = terminals.shell_mark(environments.of(process.pid))
        found = self.by_leader.get((uid, int(mark))) if mark.isdecimal() else None
        return found if found and found.kind is Kind.SHELL else None

    def _most_like(
        self, process: proc.Process, uid: int, ancestors: list[proc.Process]
    ) -> Workspace | None:
        """Return the terminal that an orphan comes from. Its parent may have ended unseen.

        Most terminals have a cgroup or a variable of their own. Failing those, the directory may
        tell. If two fit as well, return neither.
        """
        top = [process, *(each for each in ancestors if proc.age(each.start) < FRESH_S)][-1]
        is_adopted = top.parent == 1 or proc.short_name(top.parent) == b"systemd"
        if not is_adopted or proc.age(top.start) >= FRESH_S:
            return None
        variables, cgroups = set(environments.of(top.pid)), proc.cgroups(top.pid)
        folder = next((os.fsdecode(v[4:]) for v in variables if v.startswith(b"PWD=")), "")
        likeness: dict[Workspace, tuple[bool, int, int]] = {}
        for each in self.by_id.values():
            is_terminal = each.kind is Kind.TERMINAL and each.uid == uid
            if is_terminal and (front := self._front(each, top)):
                # Only its shell's are compared, since nothing shows what that has exported since.
                theirs = {v for v in environments.of(each.leader) if not v.startswith(CHANGING)}
                if (shared := len(theirs & variables)) >= LEAST_LIKENESS * len(theirs):
                    there = proc.link(front.pid, "cwd")
                    nearness = len(there) * f"{folder}/".startswith(f"{there}/")
                    likeness[each] = proc.cgroups(each.leader) == cgroups, shared, nearness
        best = [each for each in likeness if likeness[each] == max(likeness.values())]
        return best[0] if len(best) == 1 else None

    def _front(self, workspace: Workspace, younger: proc.Process) -> proc.Process | None:
        if not (leader := proc.find(workspace.leader, workspace.start)):
            return None
        line = (terminals.front(leader), leader)
        return next((p for p in line if (p.start, p.pid) < (younger.start, younger.pid)), None)

    def _agent_in(self, workspace: Workspace, orphan: proc.Process) -> Agent | None:
        front = self._front(workspace, orphan) if proc.age(orphan.start) < FRESH_S else None
        command = self.commands.by_pid.get(front.pid) if front else None
        return command.passed_on().agent if command else None
