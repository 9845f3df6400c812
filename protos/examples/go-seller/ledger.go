package main

import (
	"bytes"
	"encoding/hex"
	"errors"
	"os"
	"path/filepath"
	"time"

	pb "peermarket.example/seller/gen/peer/v1"
)

const (
	day           = 24 * time.Hour
	offerLifetime = time.Hour
	deliverWithin = 7 * day
)

type state string

const (
	agreed    state = "agreed"
	delivered state = "delivered"
	settled   state = "settled"
	disputed  state = "disputed"
	lapsed    state = "lapsed"
)

// account is one learner's part of the ledger.
type account struct {
	Answers map[string]*answer // by the offer's request id, for a day
	Deals   map[string]*deal
}

type answer struct {
	At       time.Time
	Offer    []byte
	Accepted bool
	Rise     float64 // what its price was for
}

type deal struct {
	State            state
	MovedAt          time.Time
	SettlementDigest []byte
	Evidence         []byte // a Receipt without its cards; protobuf merges what is appended
}

func (d *deal) move(to state) {
	d.State, d.MovedAt = to, time.Now()
}

func (d *deal) contract() *pb.Contract {
	return reread(reread(d.Evidence, &pb.Receipt{}).Contract.Body, &pb.Contract{})
}

func (a *account) paid() (offers []*pb.PriceOffer) {
	for _, d := range a.Deals {
		if d.State == settled {
			offers = append(offers, d.contract().Offer)
		}
	}
	return offers
}

// disputable gives the unpaid offers that the learner has disputed, or can, on its own word.
func (a *account) disputable() (offers []*pb.PriceOffer) {
	for _, d := range a.Deals {
		if contract := d.contract(); d.State != settled && d.State != lapsed && !contract.Firm {
			offers = append(offers, contract.Offer)
		}
	}
	return offers
}

// standing gives an accepted offer that is under an hour old, and its answer.
func (a *account) standing(id []byte) (*pb.PriceOffer, *answer) {
	given := a.Answers[hex.EncodeToString(id)]
	if given == nil || !given.Accepted || time.Since(given.At) > offerLifetime {
		return nil, nil
	}
	return reread(given.Offer, &pb.PriceOffer{}), given
}

// isUsedUp allows an offer one contract, or with a scope two: a sample, and the rest.
func (a *account) isUsedUp(id []byte, offer *pb.PriceOffer) bool {
	made := 0
	for _, d := range a.Deals {
		if bytes.Equal(d.contract().OfferId, id) {
			made++
		}
	}
	return made >= 2 || made == 1 && offer.Scope == nil
}

func (a *account) hasBadDebt() bool {
	for _, d := range a.Deals {
		if d.State == disputed || d.State == delivered && time.Since(d.MovedAt) > day {
			return true
		}
	}
	return false
}

// transact changes a learner's account. The change is on disk if it returns nil, and lost otherwise.
func (m *market) transact(learner string, change func(*account) error) error {
	m.ledgerMutex.Lock()
	defer m.ledgerMutex.Unlock()
	path := filepath.Join(m.home, "ledger", learner+".json")
	a := &account{Answers: map[string]*answer{}, Deals: map[string]*deal{}}
	if err := load(path, a); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	for id, earlier := range a.Answers {
		if time.Since(earlier.At) > day {
			delete(a.Answers, id)
		}
	}
	for _, d := range a.Deals {
		if d.State == agreed && time.Since(d.MovedAt) > deliverWithin {
			d.move(lapsed)
		}
	}
	if err := change(a); err != nil {
		return err
	}
	return save(path, a)
}
