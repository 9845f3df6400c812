package main

import (
	"math"
	"sort"

	"google.golang.org/protobuf/proto"

	pb "peermarket.example/seller/gen/peer/v1"
)

const maxRanges = 256

// scopeOf gives an offer with no scope the one that it means: the first so many rows.
func scopeOf(offer *pb.PriceOffer) *pb.Scope {
	if offer.Scope != nil {
		return offer.Scope
	}
	return &pb.Scope{Published: offer.Rows, Edges: []int64{math.MinInt64, math.MaxInt64}}
}

func isSound(scope *pb.Scope, rows uint64) bool {
	edges := scope.GetEdges()
	for i := 1; i < len(edges); i++ {
		if edges[i-1] >= edges[i] {
			return false
		}
	}
	return len(edges)%2 == 0 && len(edges) <= 2*maxRanges && 0 < scope.GetPublished() && scope.Published <= rows
}

func covers(edges []int64, key int64) bool {
	return sort.Search(len(edges), func(i int) bool { return edges[i] > key })%2 == 1
}

// anyKey tells whether some key meets a condition, which can change only at these edges.
func anyKey(meets func(key int64) bool, edges ...[]int64) bool {
	for _, some := range edges {
		for _, key := range some {
			if meets(key) {
				return true
			}
		}
	}
	return false
}

// placesIn lists a scope's records. The keys are in the order of publication.
func placesIn(keys []int64, scope *pb.Scope) (places []int) {
	for place, key := range keys[:scope.Published] {
		if covers(scope.Edges, key) {
			places = append(places, place)
		}
	}
	return places
}

// highest gives each record's highest rung among these offers, plus one, or 0 if none has it.
func highest(keys []int64, offers ...*pb.PriceOffer) []int {
	held := make([]int, len(keys))
	for _, offer := range offers {
		level := rungOf(offer.Epsilon) + 1
		for _, place := range placesIn(keys, scopeOf(offer)) {
			if level > held[place] {
				held[place] = level
			}
		}
	}
	return held
}

// isSample tells whether a learner that disputed this offer too would keep only a sample unpaid.
func isSample(keys []int64, paid, disputable []*pb.PriceOffer, offer *pb.PriceOffer) bool {
	held := highest(keys, paid...)
	unpaid := func(offers ...*pb.PriceOffer) (records int) {
		for place, level := range highest(keys, offers...) {
			if level > held[place] {
				records++
			}
		}
		return records
	}
	all := unpaid(append(disputable, offer)...)
	return unpaid(offer) == 0 || all <= 3*len(keys)/10 || all <= len(keys)/4+fewestBlockRows
}

// count sorts a scope's records by the highest rung at which the paid offers hold them.
func count(keys []int64, paid []*pb.PriceOffer, scope *pb.Scope) []uint64 {
	held := highest(keys, paid...)
	rows := make([]uint64, 1+len(ladder))
	for _, place := range placesIn(keys, scope) {
		rows[held[place]]++
	}
	return rows
}

// rise is what is priced: the sum, over the records, of each one's rise in ε.
func rise(rows []uint64, rung int) float64 {
	sum := float64(rows[0]) * ladder[rung]
	for held, epsilon := range ladder[:rung] {
		sum += float64(rows[held+1]) * (ladder[rung] - epsilon)
	}
	return sum
}

// isPart tells whether a contract may take these terms from an accepted offer, its price aside.
func isPart(part, whole *pb.PriceOffer) bool {
	if whole.Scope == nil || part.Scope == nil {
		return proto.Equal(part, whole)
	}
	own, all := part.Scope.Edges, whole.Scope.Edges
	cut := proto.Clone(whole).(*pb.PriceOffer)
	cut.Scope.Edges, cut.Epsilon, cut.Rows, cut.Price = own, part.Epsilon, part.Rows, part.Price
	outside := func(key int64) bool { return covers(own, key) && !covers(all, key) }
	return proto.Equal(part, cut) && rungOf(part.Epsilon) <= rungOf(whole.Epsilon) && !anyKey(outside, own, all)
}
