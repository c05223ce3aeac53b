/// <reference path="./heddle-scheduler-types.d.ts" />
declare module 'heddle:scheduler/cluster@0.1.0' {
  /**
   * The waiting shapes that can start now, so that a policy need not try the others.
   */
  export function openings(): Array<Opening>;
  /**
   * Starts up to `at-most` tasks. A gang starts whole or not at all, so for one, `at-most` must cover it.
   * `expected` stands in for the time limit when the host checks this round's reservations.
   *
   * @throws {Error & { payload: Refusal }} The error of the result, as the `payload` of the thrown error.
   */
  export function place(ask: AskId, to: Target, atMost: number, expected: Millis | undefined): Array<Started>;
  /**
   * How many of the ask's tasks the limits of its queue allow now. 0 counts as `over-limit`.
   */
  export function allowance(ask: AskId): number;
  /**
   * Nodes where a task can start now, one of each kind and fullest first, for a policy to score.
   */
  export function candidates(ask: AskId, limit: number): Array<Candidate>;
  /**
   * For the rest of this round, refuses placements that would delay the ask's next task, or its
   * gang. Returns when it can start, if time limits tell. Reserve the ask again in each round
   * and it keeps the same nodes. A node serves one reservation at a time.
   * 
   * Where time limits don't tell, a `patient` reservation holds nothing for as long as tasks
   * older than itself are in the way regardless.
   *
   * @throws {Error & { payload: Refusal }} The error of the result, as the `payload` of the thrown error.
   */
  export function reserve(ask: AskId, patient: boolean): Instant | undefined;
  /**
   * The asks that were reserved for when any last was, and that still wait.
   */
  export function lastReserved(): BigUint64Array;
  /**
   * Attempts in this very queue that may be preempted now, newest first. If some are too young,
   * the host calls for a round when the first of those is old enough.
   */
  export function preemptible(queue: string, limit: number): Array<Attempt>;
  /**
   * Ends enough of `victims`, earliest listed first, for the ask's next task or its gang to
   * start, or else none. A gang's members go together, and earlier victims that are still leaving
   * count. The room is kept for the ask. Returns the attempts that it ends.
   *
   * @throws {Error & { payload: Refusal }} The error of the result, as the `payload` of the thrown error.
   */
  export function makeRoom(ask: AskId, victims: BigUint64Array): Array<Attempt>;
  /**
   * Starts a copy of the attempt on the first of `nodes` that has room, or with none listed, on
   * any. It is never the original's node. The first of the two to succeed ends the other.
   *
   * @throws {Error & { payload: Refusal }} The error of the result, as the `payload` of the thrown error.
   */
  export function speculate(attempt: AttemptId, nodes: Uint32Array): Started;
  /**
   * The host stores a plan that stands, keeps other work out of its slots and starts its tasks,
   * under every policy. An error says, for a person, why some job has no slots at all. The plans
   * of one call to the policy share a fixed amount of effort.
   *
   * @throws {Error & { payload: string }} The error of the result, as the `payload` of the thrown error.
   */
  export function plan(draft: Draft): Forecast;
  /**
   * The jobs with hard deadlines that have no plan, or have lost theirs.
   */
  export function unplanned(): BigUint64Array;
  export type AskId = import('heddle:scheduler/types@0.1.0').AskId;
  export type Attempt = import('heddle:scheduler/types@0.1.0').Attempt;
  export type AttemptId = import('heddle:scheduler/types@0.1.0').AttemptId;
  export type Instant = import('heddle:scheduler/types@0.1.0').Instant;
  export type JobId = import('heddle:scheduler/types@0.1.0').JobId;
  export type Millis = import('heddle:scheduler/types@0.1.0').Millis;
  export type NodeId = import('heddle:scheduler/types@0.1.0').NodeId;
  export type Resources = import('heddle:scheduler/types@0.1.0').Resources;
  export type ShapeId = import('heddle:scheduler/types@0.1.0').ShapeId;
  /**
   * With no `gpus`, the host picks the devices. With them, one task starts.
   */
  export interface Pin {
    node: NodeId,
    gpus: Uint32Array,
  }
  /**
   * How long to hold out for a preferred node, and then for one in the same rack. The time runs
   * from when the shape first lets room go by, and the host calls for a round when it is up.
   */
  export interface Waits {
    node: Millis,
    rack: Millis,
  }
  /**
   * `pack` takes the fullest nodes that have room, with any that the ask prefers first. Nodes with
   * GPUs come last, and of those, the one where the GPUs that are left stay most usable.
   * `near` is the same, but can wait. `spread` takes the emptiest.
   */
  export type Target = TargetPack | TargetNear | TargetSpread | TargetOn;
  export interface TargetPack {
    tag: 'pack',
  }
  export interface TargetNear {
    tag: 'near',
    val: Waits,
  }
  export interface TargetSpread {
    tag: 'spread',
  }
  export interface TargetOn {
    tag: 'on',
    val: Pin,
  }
  /**
   * The first four are ordinary answers. The others are mistakes, which the host counts.
   * # Variants
   * 
   * ## `"no-room"`
   * 
   * ## `"reserved"`
   * 
   * ## `"over-limit"`
   * 
   * ## `"not-near"`
   * 
   * ## `"nothing-pending"`
   * 
   * ## `"unknown-id"`
   * 
   * ## `"not-allowed"`
   */
  export type Refusal = "no-room" | "reserved" | "over-limit" | "not-near" | "nothing-pending" | "unknown-id" | "not-allowed";
  export interface Started {
    attempt: AttemptId,
    node: NodeId,
  }
  /**
   * With `within`, only work that ends in that time may start, because of a reservation.
   */
  export interface Opening {
    shape: ShapeId,
    within?: Millis,
  }
  export interface Candidate {
    node: NodeId,
    free: Resources,
    freeMillisByGpu: Uint32Array,
  }
  export interface Draft {
    /**
     * Jobs with hard deadlines. Their unstarted tasks get the earliest free slots, job by job,
     * around the slots of all other jobs.
     */
    jobs: BigUint64Array,
    /**
     * Attempts that may be preempted for it, earliest listed first. The host spares those that
     * are within their queue's guarantee, unless they are in a job's own and no more urgent.
     */
    victims: BigUint64Array,
    /**
     * If it is ahead, slots before it stay as they are, and no new one is sooner.
     */
    notBefore: Instant,
    /**
     * Whether the plan is to stand, if it meets every deadline.
     */
    commit: boolean,
  }
  /**
   * `ends` has the earliest deadline that each of the draft's jobs would meet.
   */
  export interface Forecast {
    ends: BigUint64Array,
    promised: boolean,
  }
}
